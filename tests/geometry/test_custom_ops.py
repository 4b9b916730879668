import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from edgeexport.capture.custom_ops import lower_custom_ops
from edgeexport.capture.onnx_file import OnnxSource
from edgeexport.errors import UserError
from tests.geometry.attention import attend
from tests.geometry.support import highest_rank, host_ops
from tests.rewrite.helpers import build, rewritten, run, weights


def custom(domain, op_type, feeds, constants, order, opset=21, **attrs):
    inputs = [ir.val(name, ir.DataType.FLOAT, ir.Shape(array.shape)) for name, array in feeds.items()]
    stored = [ir.val(name, const_value=ir.tensor(array, name=name)) for name, array in constants.items()]
    values = {value.name: value for value in (*inputs, *stored)}
    node = ir.node(op_type, [values[name] for name in order], attrs, domain=domain, name="custom")
    node.outputs[0].name, node.outputs[0].dtype = "y", ir.DataType.FLOAT
    opsets = {"": opset, domain: 1}
    graph = ir.Graph(inputs, node.outputs, nodes=[node], initializers=stored, opset_imports=opsets, name="g")
    return ir.Model(graph, ir_version=10)


def lowered(model, feeds):
    lower_custom_ops(model)
    assert list(model.opset_imports) == [""] and model.graph.outputs[0].name == "y"
    return run(model, feeds)[0]


@pytest.mark.parametrize(("mode", "padding", "corners"), [(0, 0, 0), (1, 1, 1), (2, 2, 0)])
@pytest.mark.parametrize("domain", ["mmcv", "mmdeploy"])
def test_grid_sampler(domain, mode, padding, corners):
    feeds = {"x": weights(1, 2, 5, 6), "grid": weights(1, 3, 4, 2)}
    attrs = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": corners}
    expected = torch.grid_sampler(*map(torch.from_numpy, feeds.values()), mode, padding, bool(corners))
    found = lowered(custom(domain, "grid_sampler", feeds, {}, feeds, **attrs), feeds)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("domain", "op_type", "padding", "order"),
    [
        ("mmcv", "MMCVModulatedDeformConv2d", [2, 1], ["x", "offset", "mask", "weight", "bias"]),
        ("mmdeploy", "MMCVModulatedDeformConv2d", [2, 1], ["x", "offset", "mask", "weight"]),
        ("mmcv", "MMCVDeformConv2d", [2, 1], ["x", "offset", "weight"]),
        ("mmdeploy", "MMCVDeformConv2d", [2, 2, 1, 1], ["x", "offset", "weight"]),
    ],
)
def test_deformable_convolution(domain, op_type, padding, order):
    """Every tap is shifted one row down, so it is a plain convolution with its padding moved."""
    offset = np.zeros((1, 2 * 9, 2, 8, 3), np.float32)
    offset[:, :, 0] = 1
    feeds = {"x": weights(1, 4, 6, 6), "offset": offset.reshape(1, 36, 8, 3)}
    constants = {
        "mask": np.full((1, 18, 8, 3), 0.5, np.float32),
        "weight": weights(6, 2, 3, 3),
        "bias": weights(6),
    }
    attrs = {"stride": [1, 2], "padding": padding, "dilation": [1, 1], "groups": 2, "deform_groups": 2}
    padded = F.pad(torch.from_numpy(feeds["x"]), [1, 1, 1, 3]) * (0.5 if "mask" in order else 1)
    bias = torch.from_numpy(constants["bias"]) if "bias" in order else None
    expected = F.conv2d(padded, torch.from_numpy(constants["weight"]), bias, (1, 2), groups=2)
    found = lowered(custom(domain, op_type, feeds, constants, order, **attrs), feeds)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_roi_align():
    feeds = {"x": weights(2, 3, 4, 4), "rois": np.array([[1, 0, 0, 8, 8]], np.float32)}
    attrs = {"output_height": 2, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": 2, "aligned": 1}
    found = lowered(custom("mmcv", "MMCVRoiAlign", feeds, {}, feeds, mode="avg", **attrs), feeds)
    np.testing.assert_allclose(found, F.avg_pool2d(torch.from_numpy(feeds["x"][1:]), 2), atol=1e-5)


def test_deformable_attention_in_an_old_file_reaches_the_npu(tmp_path):
    sizes = [(4, 5), (2, 3)]
    feeds = {
        "value": weights(2, 26, 2, 4),
        "locations": weights(2, 7, 2, 2, 3, 2) / 3 + 0.5,
        "shares": weights(2, 7, 2, 2, 3),
    }
    constants = {"sizes": np.array(sizes), "starts": np.array([0, 20])}
    order = ["value", "sizes", "starts", "locations", "shares"]
    model = custom(
        "mmdeploy", "MMCVMultiScaleDeformableAttention", feeds, constants, order, 11, im2col_step=64
    )
    model.graph.outputs[0].shape = ir.Shape([2, 7, 8])
    onnx.save(ir.to_proto(model), tmp_path / "model.onnx")
    source = OnnxSource(tmp_path / "model.onnx").capture(feeds)

    def reference(b, value, locations, shares):
        return attend(b, value, sizes, locations, b.reshape(shares, (2, 7, 2, 6)))

    np.testing.assert_allclose(run(source, feeds)[0], run(build(reference, **feeds), feeds)[0], atol=1e-5)
    result = rewritten(source, feeds).model
    assert highest_rank(result) <= 5
    assert set(host_ops(result)) <= {"Reshape"}  # the input itself has rank 6


@pytest.mark.parametrize(
    ("order", "attrs", "message"),
    [
        (["x"], {}, "expected 2 inputs"),
        (["x", "grid"], {"padding_mode": 7}, "'padding_mode' between 0 and 2"),
    ],
)
def test_a_malformed_node_is_the_users_error(order, attrs, message):
    feeds = {"x": weights(1, 2, 5, 6), "grid": weights(1, 3, 4, 2)}
    with pytest.raises(UserError, match=message):
        lower_custom_ops(custom("mmcv", "grid_sampler", feeds, {}, order, **attrs))

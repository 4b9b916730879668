"""PETR and Sparse4D, narrow: their variants, batches and seeded weights. Golden data is in checks/."""

import numpy as np
import pytest
import torch

from edgeexport.capture.load import capture
from edgeexport.capture.module import ModuleSource
from edgeexport.models.deformable_conv import DeformableConv
from edgeexport.models.geometry import invert_affine
from edgeexport.models.petr_position import Frustum
from edgeexport.models.seeded import camera_ring
from tests.detect3d import narrow


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def batch(frames, names=("images", "lidar2img", "pose", "timestamp")):
    return [torch.from_numpy(np.stack([frame[name] for frame in frames])) for name in names]


def test_the_affine_inverse():
    matrices = camera_ring(6, 90, 160).double()
    matrices[:, :3, 3] = torch.arange(18.0).view(6, 3)
    torch.testing.assert_close(invert_affine(matrices), torch.linalg.inv(matrices))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_deformable_convolution_is_onnx_s(stride):
    torch.manual_seed(0)
    layer, x = DeformableConv(3, 4, stride), torch.randn(2, 3, 7, 9)
    plain = torch.nn.functional.conv2d(x, layer.weight, stride=stride, padding=1)
    torch.testing.assert_close(layer(x), plain / 2, atol=1e-5, rtol=0)  # no shift, and sigmoid(0)
    layer.conv_offset.weight.normal_(std=0.3)
    model = capture(ModuleSource(layer), {"x": x.numpy()}, probes=[{"x": x.flip(0).numpy()}])
    assert "DeformConv" in {node.op_type for node in model.graph}


def test_depth_bins():
    extent = (-61, -61, -10, 61, 61, 10)
    assert Frustum(4, extent, increasing=False).depths.tolist() == [1, 16, 31, 46]
    assert Frustum(4, extent).depths.tolist() == pytest.approx([1, 7, 19, 37])


@pytest.mark.parametrize("settings", [{}, {"position": "learned", "depths": "linear"}])
def test_petr_depends_on_images_and_rig_and_takes_batches(settings):
    model = narrow.petr(**settings)
    a, b = (narrow.drive(1, seed, 58)[0] for seed in (1, 2))
    frames, names = (
        [a, a | {"images": b["images"]}, a | {"lidar2img": b["lidar2img"]}],
        ("images", "lidar2img"),
    )
    logits = model.predict(*batch(frames, names))[-1].logits
    assert (logits[1] - logits[0]).std() > 0.1 and (logits[2] - logits[0]).std() > 0.001
    torch.testing.assert_close(
        model.predict(*batch(frames[2:], names))[-1].logits[0], logits[2], atol=1e-4, rtol=0
    )


def test_petr_does_not_see_a_camera_that_is_all_padding():
    model, (images, lidar2img) = narrow.petr(), batch(narrow.drive(1, 0, 58), ("images", "lidar2img"))
    padding = torch.zeros(6, *narrow.SIZE, dtype=torch.bool)
    plain = model(images[0], lidar2img[0])["scores"]
    torch.testing.assert_close(model(images[0], lidar2img[0], padding)["scores"], plain)
    padding[5] = True
    masked = model(images[0], lidar2img[0], padding)["scores"]
    images[0, 5] *= -1
    assert torch.equal(model(images[0], lidar2img[0], padding)["scores"], masked)
    assert not torch.allclose(masked, plain)


def test_sparse4d_treats_each_sequence_of_a_batch_by_itself():
    model, steady, paused = narrow.sparse4d(), narrow.drive(2, 1), narrow.drive(2, 2)
    paused[1]["timestamp"] += 2

    def second_frame(*sequences):
        memory = model.predict(*batch([frames[0] for frames in sequences])).memory
        return memory, model.predict(*batch([frames[1] for frames in sequences]), memory)

    memory, both = second_frame(steady, paused)
    assert torch.equal(both.ids[0], torch.cat((memory.ids[0], torch.arange(120, 160))))
    assert torch.equal(both.ids[1], torch.arange(120, 240))
    for row, frames in enumerate((steady, paused)):
        alone = second_frame(frames)[1].predictions[-1].logits[0]
        torch.testing.assert_close(both.predictions[-1].logits[row], alone, atol=1e-3, rtol=0)


def test_sparse4d_depends_on_the_images_and_trains():
    model, frames = narrow.sparse4d(), narrow.drive(2)
    with torch.enable_grad():
        predictions = model.predict(
            *batch([frames[0], frames[0] | {"images": frames[1]["images"]}])
        ).predictions
        sum(x.square().mean() for layer in predictions for x in layer).backward()
    assert (predictions[0].logits[0] - predictions[0].logits[1]).std() > 0.1
    assert all(x.grad is not None and x.grad.isfinite().all() for x in model.parameters())

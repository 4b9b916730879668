"""Graphs as other tools write them, from the file to a checked bundle."""

import numpy as np
import onnx
import onnx.parser
import pytest

import edgeexport
from edgeexport.capture.onnx_file import OnnxSource
from tests.front import tiny


def write(path, text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def weights(*dims):
    return np.random.default_rng(dims).normal(0, 0.3, dims).astype(np.float32)


def test_a_float16_file_is_converted_in_float32(tmp_path):
    text = """(float16[1, 3, 8, 8] x) => (float16[1, 4, 6, 6] y) {
        half = Constant<value = float[1] {0.5}>()
        factor = Cast<to = 10>(half)
        h = Conv(x, w)
        y = Mul(h, factor)
    }"""
    path = write(tmp_path / "half.onnx", text, w=weights(4, 3, 3, 3).astype(np.float16))
    feeds = tiny.noise(8, x=(1, 3, 8, 8))
    report = edgeexport.convert(path, feeds, tmp_path / "out")
    assert report.passed and not report.estimate.host_ops
    found = edgeexport.Runtime(report).run(x=feeds[0]["x"].astype(np.float16))["y"]
    assert found.dtype == np.float32 and edgeexport.check(report.bundle, source=path).passed


def test_a_float64_grid_on_a_float32_map(tmp_path):
    text = """(float[1, 2, 4, 4] x, float[1, 3, 3, 2] points) => (float[1, 2, 3, 3] y) {
        wide = Cast<to = 11>(points)
        grid = Mul(wide, factor)
        y = GridSample(x, grid)
    }"""
    (feeds,) = tiny.noise(1, x=(1, 2, 4, 4), points=(1, 3, 3, 2))
    source = OnnxSource(write(tmp_path / "wide.onnx", text, factor=np.array(0.5)))
    plain = OnnxSource(write(tmp_path / "plain.onnx", text.replace("11", "1"), factor=np.float32([0.5])))
    assert {node.outputs[0].dtype.name for node in source.capture(feeds).graph} == {"FLOAT"}
    np.testing.assert_array_equal(source.run(feeds)["y"], plain.run(feeds)["y"])


def test_opset_11_with_an_op_outside_the_table_gives_parts(tmp_path):
    text = """(float[N, 3, 6, 6] x) => (float[N, 4] y) {
        h = Conv(x, w)
        squares = Slice(h, starts, ends, axes)
        d = Det(squares)
        y = Gemm(d, v)
    }"""
    cuts = {"starts": np.array([0, 0]), "ends": np.array([2, 2]), "axes": np.array([2, 3])}
    path = write(tmp_path / "old.onnx", text, 11, w=weights(8, 3, 3, 3), v=weights(8, 4), **cuts)
    report = edgeexport.convert(path, tiny.noise(32, x=(1, 3, 6, 6)), tmp_path / "out")
    assert report.passed and [op.op for op in report.estimate.host_ops] == ["Det"]
    parts = sorted(file.name for file in (tmp_path / "out/parts").iterdir())
    assert parts == ["0_npu.onnx", "1_host.onnx", "2_npu.onnx", "wiring.json"]


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_a_ready_made_mask_leaves_nothing_on_the_host(tmp_path, fill):
    text = """(float[1, 2, 6, 8] x, float[1, 1, 6, 6] mask) => (float[1, 2, 6, 8] y) {
        keys = Transpose<perm = [0, 1, 3, 2]>(x)
        scores = MatMul(x, keys)
        masked = Add(scores, mask)
        p = Softmax(masked)
        broken = IsNaN(p)
        guarded = Where(broken, zero, p)
        y = MatMul(guarded, x)
    }"""
    path = write(tmp_path / "masked.onnx", text, zero=np.zeros((), np.float32))
    feeds = tiny.noise(16, x=(1, 2, 6, 8), mask=(1, 1, 6, 6))
    for feed in feeds:
        feed["x"] *= 0.5
        feed["mask"] = np.where(feed["mask"] > 0.5, fill, 0).astype(np.float32)
        feed["mask"][..., 0, :] = fill
    report = edgeexport.convert(path, feeds, tmp_path / "out")
    assert report.passed and not report.estimate.host_ops

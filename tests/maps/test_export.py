"""Narrow map models through the toolchain."""

import onnxruntime
import pytest

import edgeexport
from edgeexport.errors import UserError
from tests.maps.narrow import HEIGHT, NARROW, WIDTH, frame

SMALL = {f"args.{key}": value for key, value in NARROW.items()} | {
    "inputs.images.shape": [6, 3, HEIGHT, WIDTH]
}
CROWDED = {"degrees": (0, 20, -20, 180, -110, 110)}  # three cameras see what lies ahead
WIDE = {"focal": 20.0, "degrees": (0, 0, 180, 180, 180, 180)}


def sample(seed=0, **rig):
    inputs = frame(seed, **rig)
    return {name: inputs[name].numpy() for name in ("images", "lidar2img", "can_bus")}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    samples = [sample(seed, focal=76.0 + seed % 2) for seed in range(4)]
    return edgeexport.convert("maptr_tiny", samples, tmp_path_factory.mktemp("map") / "out", settings=SMALL)


def test_a_frame_runs_on_the_npu_without_logs_gathers_or_scatters(converted):
    assert converted.passed
    assert all(op.rig for op in converted.estimate.host_ops)
    ops = {op.op for op in converted.estimate.ops if op.unit != "rig"}
    assert "GridSample" in ops
    assert not any(op.startswith(("Log", "Gather", "Scatter")) for op in ops)
    assert any("seeded" in note for note in converted.notes)


@pytest.mark.parametrize(("rig", "limit"), [(CROWDED, "cameras a cell"), (WIDE, "cells a camera")])
def test_an_overflowing_rig_is_an_error_in_every_runtime(converted, rig, limit):
    inputs = sample(**rig)
    with pytest.raises(UserError, match=limit):
        edgeexport.Runtime(converted)(inputs)
    with pytest.raises(UserError, match="rig overflows"):
        edgeexport.check(converted, [inputs])
    for file in ("model.onnx", "float.onnx"):
        with pytest.raises(Exception, match="rig_overflow_in_"):
            onnxruntime.InferenceSession(converted.bundle / file).run(None, inputs)


def test_an_overflowing_rig_among_the_samples_stops_the_conversion(tmp_path):
    samples = [sample(0), sample(1), sample(2, **CROWDED), sample(3)]
    with pytest.raises(UserError, match=r"swap_args\.CameraAttention\.overlap"):
        edgeexport.convert("maptr_tiny", samples, tmp_path / "out", settings=SMALL | {"args.layers": 1})


def test_skipped_rules_leave_their_ops_and_swap_arguments_arrive():
    settings = {"skip_rules": ["carry_logit", "refine_probability"], "swap_args.CameraAttention.headroom": 9}
    roomy = edgeexport.benchmark("maptr_tiny", [sample()], settings=SMALL | settings).estimate
    assert "Log" in {op.op for op in roomy.ops}
    (weights,) = (
        op for op in roomy.ops if op.op == "Gemm" and op.module.endswith("sampling.attention_weights")
    )
    assert weights.macs == 6 * 200 * 32 * 60  # every camera has room for all cells

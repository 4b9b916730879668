"""Narrow versions of the map recipes and their variants convert and pass, on the synthetic drive."""

import pytest

import edgeexport
from tests.maps.narrow import NARROW

SMALL = {f"args.{key}": value for key, value in NARROW.items()} | {"inputs.images.shape": [6, 3, 96, 160]}
HISTORY = {
    "args.history": True,
    "inputs.lidar2ego": {"shape": [4, 4]},
    "inputs.pose": {"shape": [4, 4], "dtype": "float64"},
    "inputs.last_bev": {"shape": [1, 10, 20, 32]},
    "state": {"last_bev": "bev", "last_pose": "inputs.pose"},
}
VARIANTS = {
    "lss": ("maptrv2_r50", {"args.dimensions": 3, "args.centerlines": True}),
    "images": (
        "maptrv2_bevformer",
        {"args.attend": "both", "args.encoder": "ipm", "args.backbone": "resnet18"},
    ),
    "history": ("maptroe", {"inputs.sd_map.shape": [1, 10, 20], **HISTORY}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, tmp_path):
    recipe, settings = VARIANTS[variant]
    data = "drive:4x2" if "state" in settings else "drive:12x1"
    report = edgeexport.convert(recipe, data, tmp_path / "out", settings=SMALL | settings)
    assert report.passed
    on_npu = {op.op for op in report.estimate.ops if op.unit not in ("rig", "host")}
    assert not any(op.startswith(("Log", "Gather", "Scatter")) for op in on_npu)
    if variant != "history":  # whose pose arithmetic needs float64
        assert all(op.rig for op in report.estimate.host_ops)

"""Pretrained classifiers with no recipe pass, at half ONNX Runtime's noise power and near int8's cost."""

import pytest

from benchmarks.classifiers import FACTORIES, compare


@pytest.mark.parametrize(("name", "mac_cost"), [("resnet18", 1.05), ("resnet50", 1.05), ("vit", 1.25)])
def test_a_bare_classifier(shared, name, mac_cost):
    result = compare(f"{FACTORIES}:{name}", shared / "data/coco/calib", shared / "data/coco/val", count=16)
    print(name, result.report.estimate.mac_cost, result.ours_db, result.peer_db)
    assert result.report.passed
    assert not result.report.estimate.host_ops
    assert result.report.estimate.mac_cost <= mac_cost
    assert result.ours_db >= result.peer_db + 3.02

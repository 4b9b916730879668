"""Pretrained DETR from PyTorch to a bundle, through the command line, scored by an independent judge."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edgeexport.data.files import find_records
from edgeexport.pipeline.job import open_job


@dataclass
class Finished:
    code: int
    stdout: str
    peak_gb: float


def edgeexport(*arguments):
    command = [sys.executable, "-m", "edgeexport", *map(str, arguments)]
    as_a_user = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=as_a_user) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    print(stdout)
    return Finished(os.waitstatus_to_exitcode(status), stdout, usage.ru_maxrss * 1024 / 1e9)


@pytest.fixture(scope="module")
def converted(shared, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("detr") / "bundle"
    return bundle, edgeexport("convert", "detr_r50", "--calib", shared / "data/coco/calib", "-o", bundle)


@pytest.fixture(scope="module")
def judged(shared, converted):
    bundle, _ = converted
    judge = [shared / "tools/judge_detr.py", bundle / "model.onnx", shared / "data/coco/val"]
    printed = subprocess.check_output([sys.executable, *judge, "--float", bundle / "float.onnx"], text=True)
    print(printed)
    return json.loads(printed)


def test_model_and_preprocessing_match_the_golden_outputs(shared):
    golden = np.load(shared / "golden/detr_r50/outputs.npz")
    job = open_job("detr_r50", {})
    loader = job.settle(None)
    for index, file in enumerate(golden["files"]):
        (record,) = find_records(shared / "data/coco/val" / str(file))
        outputs = job.source.run(loader.load(record).inputs)
        np.testing.assert_allclose(outputs["logits"][0], golden["logits"][index], rtol=0, atol=5e-3)
        np.testing.assert_allclose(outputs["boxes"][0], golden["boxes"][index], rtol=0, atol=5e-4)


def test_conversion_passes_within_6_gb(converted):
    _, finished = converted
    assert finished.code == 0
    assert finished.peak_gb < 6


def test_judge_finds_the_accuracy_kept_at_nearly_int8_cost(judged):
    assert judged["retention"] >= 97
    assert judged["mac_cost"] <= 1.5
    assert judged["float_ops"] == {}


def test_check_reports_the_judges_average_precision(shared, converted, judged):
    finished = edgeexport("check", converted[0], "--data", shared / "data/coco/val", "--json")
    assert finished.code == 0
    task = json.loads(finished.stdout)["check"]["task"]
    assert task["float"] == pytest.approx(judged["float_ap"], abs=1)
    assert task["quantized"] == pytest.approx(judged["ap"], abs=1)


def test_check_fails_when_one_weight_scale_is_wrong(converted, tmp_path):
    bundle = shutil.copytree(converted[0], tmp_path / "moved")
    model = onnx.load(bundle / "model.onnx")
    weight = [node for node in model.graph.node if node.op_type == "Conv"][20].input[1]
    name = next(node for node in model.graph.node if weight in node.output).input[1]
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * 8, name))
    onnx.save(model, bundle / "model.onnx")
    assert edgeexport("check", bundle).code == 1

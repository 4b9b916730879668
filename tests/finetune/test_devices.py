import numpy as np
import pytest
import torch
from click.testing import CliRunner

import edgeexport
from edgeexport.cli import cli
from edgeexport.graph import save
from edgeexport.ops import Executor
from edgeexport.pipeline import check, job
from edgeexport.training.trainer import Trainer
from tests.finetune.elsewhere import DEVICE, pretending
from tests.front import tiny
from tests.ops.cases import CASES, case


def test_the_pretended_device_is_as_strict_as_cuda():
    with pretending():
        x = torch.arange(3.0).to(DEVICE)
        assert np.array_equal((x * torch.tensor(2.0)).cpu().numpy(), [0, 2, 4])
        with pytest.raises(RuntimeError, match="mixes devices"):
            x + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            x.numpy()


@pytest.mark.parametrize("method", ["gradient", "mse"])
def test_all_three_commands_keep_their_tensors_on_the_device(tmp_path, monkeypatch, method):
    samples = tiny.noise(6, image=(1, 3, 32, 32))
    model = tiny.detector() if method == "gradient" else tiny.classifier()
    save(tiny.captured(model, samples[0]), tmp_path / "model.onnx")
    load, gradient, devices = job.load_recipe, Trainer._gradient, set()
    monkeypatch.setattr(job, "load_recipe", lambda *x: load(*x).model_copy(update={"device": DEVICE}))
    monkeypatch.setattr(Trainer, "_gradient", lambda *x: devices.add(x[1].device.type) or gradient(*x))
    on_device = check.OnDevice
    monkeypatch.setattr(check, "OnDevice", lambda source, example, _: on_device(source, example, DEVICE))
    for module in (job, check):
        monkeypatch.setattr(module, "select_device", lambda device: None)
    settings = {"finetune": {"steps": 2, "batch": 1, "learn_scales": True}, "calibration.method": method}
    with pretending():
        report = edgeexport.finetune(
            tmp_path / "model.onnx", samples, precision="int8", out=tmp_path / "out", settings=settings
        )
        checked = edgeexport.check(report, device="cuda")
    assert devices == {DEVICE} and checked.check.reference.endswith(DEVICE)
    values = [[x.value for x in result.check.verdict.figures] for result in (report, checked)]
    assert values[0] == pytest.approx(values[1], abs=0.01)


@pytest.mark.parametrize("command", ["convert", "finetune", "check"])
def test_a_missing_gpu_is_bad_input(files, tmp_path, command):
    arguments = [files[0], "-o", tmp_path / "out"]
    if command == "check":
        arguments = [edgeexport.convert(*files, tmp_path / "out", precision="int8").bundle]
    result = CliRunner().invoke(cli, [command, *map(str, arguments), "--device", "cuda:99"])
    assert result.exit_code == 2 and "Use --device cpu" in result.stderr


@pytest.mark.parametrize("name", CASES)
def test_every_float_kernel_stays_on_the_device(name):
    model, feeds = case(name)
    expected = Executor(model.graph).run(feeds)
    with pretending():
        found = Executor(model.graph, DEVICE).run(feeds)
        assert {x.device.type for x in found.values()} == {DEVICE}
        found = {key: x.cpu() for key, x in found.items()}
    torch.testing.assert_close(found, expected, equal_nan=True)

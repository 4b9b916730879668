"""Two CPU processes on the loopback interface, against one."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import edgeexport
from edgeexport.data.files import write_arrays
from edgeexport.graph import save
from tests.finetune import nets, worker
from tests.front import tiny
from tests.state.modules import Cell

ROOT = Path(__file__).parents[2]


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    settings = {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    command = [sys.executable, "-m", *launcher, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True, timeout=600
    )


def contents(bundle):
    return {name: (bundle / name).read_bytes() for name in ("model.onnx", "float.onnx", "report.json")}


def test_two_processes_give_the_bytes_of_one(files, tmp_path):
    shutil.copytree(files[0].parent, tmp_path, dirs_exist_ok=True)
    save(tiny.captured(Cell(), tiny.noise(1, x=(4, 8), hidden=(4, 8))[0]), tmp_path / "cell.onnx")
    (tmp_path / "cell.yaml").write_text("model: cell.onnx\nstate: {hidden: new_hidden}\n")
    frames = iter(tiny.noise(60, x=(4, 8)))
    for sequence, length in enumerate((5, 3, 6, 4, 4, 7, 3, 5, 4)):
        for index in range(length):
            write_arrays(tmp_path / f"sequences/{sequence}/{index}.npz", next(frames))
    write_arrays(nets.write_blobs(tmp_path / "broken", 4) / "1.npz", {"x": np.zeros(3, np.float32)})

    report, runs = worker.run_all(tmp_path, "one")
    result = torchrun("-m", worker.__name__, tmp_path, "two")
    assert result.returncode == 0, result.stderr
    for name in ("classic", "cell"):
        assert contents(tmp_path / "two" / name) == contents(tmp_path / "one" / name)
    assert sorted(x.name for x in (tmp_path / "two").iterdir()) == ["cell", "classic"]
    for rank in (0, 1):
        own_report, own_runs, error = json.loads((tmp_path / f"rank_{rank}.json").read_text())
        assert own_report == json.loads(json.dumps(report))
        assert 0.4 * runs < own_runs < 0.6 * runs
        assert "1.npz" in error  # which only the second process reads


def test_the_command_line_prints_once(files, tmp_path):
    source, data = files
    settings = {**worker.TRAINING, "finetune.loss": "tests.finetune.nets:place_loss"}
    assert edgeexport.finetune(source, data, tmp_path / "one", settings=settings).finetune["best_step"]
    options = [f"--set={key}={value}" for key, value in settings.items()]
    result = torchrun(
        "-m", "edgeexport", "finetune", source, "--calib", data, "-o", tmp_path / "two", *options
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Fine-tuned") == result.stderr.count("Step 6 of 6") == 1
    assert contents(tmp_path / "two") == contents(tmp_path / "one")

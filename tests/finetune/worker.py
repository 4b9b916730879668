"""What the processes of test_processes.py run: `worker.py FOLDER NAME`."""

import json
import os
import sys
from pathlib import Path

import edgeexport
from edgeexport import processes
from edgeexport.npu.emulator import Emulator

TRAINING = {"finetune.steps": 6, "finetune.batch": 3, "finetune.learning_rate": 0.05}


def run_all(folder, name):
    """Returns the report of `check`, and how often this process ran the emulator for it."""
    out = folder / name
    edgeexport.convert(
        folder / "locator.onnx", folder / "data", out / "classic", settings={"calibration.method": "mse"}
    )
    edgeexport.finetune(folder / "cell.yaml", folder / "sequences", out / "cell", settings=TRAINING)
    runs, run = [], Emulator.run
    Emulator.run = lambda *arguments: runs.append(1) or run(*arguments)
    try:
        return edgeexport.check(out / "cell", folder / "sequences").to_json(), len(runs)
    finally:
        Emulator.run = run


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with processes.together():
        result = run_all(folder, sys.argv[2])
        try:
            edgeexport.check(folder / sys.argv[2] / "classic", folder / "broken")
        except edgeexport.UserError as error:
            (folder / f"rank_{os.environ['RANK']}.json").write_text(json.dumps([*result, str(error)]))

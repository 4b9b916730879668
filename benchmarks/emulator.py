"""The emulator's speed, as a ratio to ONNX Runtime's float simulation of the same file.

    python -m benchmarks.emulator [BUNDLE | QDQ.onnx] [--target NAME] [--runs N]

Without a file it converts DETR-R50 first. The two take turns on the same input and the same threads.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

import edgeexport
from edgeexport.graph import Arrays, is_float, shape
from edgeexport.npu.emulator import Emulator
from edgeexport.npu.qdq import read_qdq
from edgeexport.npu.target import load_target
from edgeexport.ops import open_session
from edgeexport.ops.products import has_byte_instructions


def _seconds(function: Callable[[], object]) -> tuple[float, float]:
    """Elapsed and processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - processor


def _feeds(graph: ir.Graph) -> Arrays:
    rng = np.random.default_rng(0)
    return {
        str(value.name): (rng.standard_normal(shape(value)) * is_float(value)).astype(value.dtype.numpy())
        for value in graph.inputs
        if value.dtype is not None
    }


def measure(path: Path, target: str, runs: int) -> None:
    model, start = ir.load(path), time.process_time()
    emulator = Emulator(read_qdq(model), load_target(target))
    setup, session, feeds = time.process_time() - start, open_session(path), _feeds(model.graph)
    rivals = {"emulator": lambda: emulator.run(feeds), "ONNX Runtime": lambda: session.run(None, feeds)}
    rounds = [[_seconds(run) for run in rivals.values()] for _ in range(runs + 1)][1:]  # one to warm up
    instructions = "with" if has_byte_instructions() else "without"
    print(f"{torch.get_num_threads()} threads, {instructions} VNNI; medians of {runs} frames, in seconds")
    print(f"{'':14}{'elapsed':>9}{'processor':>11}")
    medians = [[statistics.median(times[i][clock] for times in rounds) for clock in (0, 1)] for i in (0, 1)]
    for name, (wall, processor) in zip(rivals, medians, strict=True):
        print(f"{name:14}{wall:9.3f}{processor:11.3f}")
    wall, processor = (theirs / ours for ours, theirs in zip(*medians, strict=True))
    print(f"{'speed ratio':14}{wall:8.2f}x{processor:10.2f}x")
    print(f"Reading the file and preparing the emulator took {setup:.2f} processor seconds.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--target", default="j6m")
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.model or Path(folder) / "detr_r50"
        if args.model is None:
            edgeexport.convert("detr_r50", out=path, target=args.target)
        measure(path / "model.onnx" if path.is_dir() else path, args.target, args.runs)


if __name__ == "__main__":
    main()

"""python -m benchmarks.fuzz [--count 1000] [--first 0] [--keep FOLDER] [--qnn] [SEED ...]

Converts random networks, each with the target and precision that its seed gives. Prints every fault, and
exits with 1 if there is any.
"""

import argparse
import gc
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from benchmarks.fuzz.trial import Outcome, run_trial, setting


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="receives each network and its bundle")
    parser.add_argument("--qnn", action="store_true", help="also run Hexagon bundles in Qualcomm's emulator")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    tried, passed, faulty = Counter[str](), Counter[str](), 0
    gc.freeze()  # `convert` collects garbage, which would otherwise walk all of PyTorch each time
    for seed in seeds:
        precision, target = setting(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / str(seed)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                outcome = run_trial(seed, folder, options.qnn)
            except Exception:
                outcome = Outcome(False, [f"crash: {traceback.format_exc(limit=-3)}"])
        for fault in outcome.faults:
            print(f"Seed {seed} ({target}, {precision}): {fault}", flush=True)
        if precision == "int16" and not (outcome.passed or outcome.faults):
            print(f"Seed {seed} ({target}): no fault, but it misses the goal in 16 bits.", flush=True)
        tried[precision] += 1
        passed[precision] += outcome.passed
        faulty += bool(outcome.faults)
    shares = ", ".join(f"{precision} {passed[precision]} of {count}" for precision, count in tried.items())
    print(f"{len(seeds)} networks in {time.process_time():.0f} processor seconds: {faulty} with faults.")
    print(f"Met the accuracy goal: {shares}.")
    return int(faulty > 0)


if __name__ == "__main__":
    raise SystemExit(main())

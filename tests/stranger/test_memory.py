"""Jobs that cannot fit are refused before their work, and more samples take no more memory."""

import functools
import math
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import edgeexport
from edgeexport import footprint
from edgeexport.data.dataset import Loader
from edgeexport.graph import save
from edgeexport.ops import Executor
from edgeexport.pipeline import job
from edgeexport.recipe import Recipe
from tests.front import tiny

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limit is known on Linux only")


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/seen/from/the/host", {"memory.max": "6000"}, 6000),
        ("4:memory:/a\n1:cpu:/", {"memory/a/memory.limit_in_bytes": "7000"}, 7000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, 100 * 1024),
    ],
)
def test_the_limit_is_the_tightest_cgroups_plus_swap(tmp_path, listing, files, limit):
    assert footprint.memory_limit(tmp_path) == math.inf
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": listing, "proc/meminfo": "MemTotal:  100 kB\nSwapTotal:  1 kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert footprint.memory_limit(tmp_path) == limit + 1024


@pytest.fixture
def limit(monkeypatch):
    def set_to(count):
        monkeypatch.setattr(footprint, "LIBRARIES", 0)
        for module in (footprint, job):
            monkeypatch.setattr(module, "memory_limit", lambda: count)

    return set_to


class Attending(nn.Module):
    """Its position term is cached outside the module."""

    runs = 0

    @staticmethod
    @functools.cache
    def position(count):
        return torch.arange(count) / count

    def forward(self, image):
        Attending.runs += 1
        tokens = image.flatten(2) + self.position(image[0, 0].numel())
        return tokens @ (tokens.transpose(1, 2) @ tokens).softmax(-1)


@on_linux
def test_a_module_is_refused_with_its_estimate_before_it_runs(tmp_path, limit):
    limit(1e6)
    Attending.runs, photos = 0, tiny.write_images(tmp_path / "photos", 2, (100, 100))
    # Two results of 1e8 elements: one of them thrice, and the other with half an activation.
    with pytest.raises(edgeexport.UserError, match=r"\[1, 3, 100, 100\].* 1\.8 GB.*smaller --shape"):
        edgeexport.convert(Attending(), photos, tmp_path / "out")
    assert Attending.runs == 0


@on_linux
def test_a_dry_run_leaves_the_models_caches_alone(limit):
    limit(1e5)
    assert edgeexport.benchmark(Attending(), shape=(1, 3, 8, 8)).estimate.macs == 2 * 3 * 64 * 64


@on_linux
def test_a_job_near_the_limit_is_warned_of_and_runs(tmp_path, limit, capsys):
    limit(700)  # 16 inputs, 20 weights and 16 results need 576 bytes at the least
    feeds = tiny.noise(2, input=(4, 4))
    assert edgeexport.convert(tiny.seeded(nn.Linear(4, 4)), feeds, tmp_path / "out").check
    assert "If it is killed" in capsys.readouterr().err


def test_a_file_is_refused_by_its_graph_but_can_still_be_priced(tmp_path, limit):
    feeds = tiny.noise(2, image=(1, 3, 20, 20))
    save(tiny.captured(Attending(), feeds[0]), tmp_path / "model.onnx")
    limit(1e6)
    with pytest.raises(edgeexport.UserError, match="GB of memory or more"):
        edgeexport.convert(tmp_path / "model.onnx", feeds, tmp_path / "out")
    assert edgeexport.benchmark(tmp_path / "model.onnx").estimate.macs


@on_linux
def test_a_shape_that_no_machine_holds_is_never_allocated():
    with pytest.raises(edgeexport.UserError, match="GB of memory or more"):
        edgeexport.benchmark(nn.Conv2d(3, 4, 1), shape=(1, 3, 6400000, 6400000))


def test_built_in_photos_are_not_painted_without_end(tmp_path):
    assert len(job.recipe_data(Recipe(model="m", calibration={"samples": 10**9}), tmp_path)) == 1024


def test_calibration_keeps_as_much_of_512_samples_as_of_32(tmp_path, monkeypatch):
    """Every input, and every result of the float graph's ops, is counted for as long as it lives."""
    alive, peak = [], 0
    load, run = Loader.load, Executor.run

    def counted_load(self, record):
        nonlocal peak
        sample = load(self, record)
        alive[:] = [*(is_alive for is_alive in alive if is_alive()), watch(sample.inputs["input"])]
        peak = max(peak, len(alive))
        return sample

    def watch(x):
        if torch.is_tensor(x):
            storage = StorageWeakRef(x.untyped_storage())
            return lambda: not storage.expired()
        array = weakref.ref(x)
        return lambda: array() is not None

    def counted_run(self, feeds, step=None):
        def counted_step(node, inputs, compute):
            results = step(node, inputs, compute) if step else compute(inputs)
            alive.extend(map(watch, results))
            return results

        return run(self, feeds, counted_step)

    monkeypatch.setattr(Loader, "load", counted_load)
    monkeypatch.setattr(Executor, "run", counted_run)
    model, peaks = tiny.seeded(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))), []
    for count in (32, 512):  # the outputs of 24 are kept, to try plans on
        alive[:], peak = [], 0
        feeds = tiny.noise(count * 4 // 3, input=(1, 4))
        edgeexport.convert(model, feeds, tmp_path / "out", calibration_samples=count, precision="int8")
        peaks.append(peak)
    assert 0 < peaks[1] <= peaks[0]

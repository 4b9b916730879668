"""Work that depends only on the rig, over frames and over several rigs."""

import numpy as np
import pytest

import edgeexport
from tests.state import modules


class Mounted(modules.Cell):
    def forward(self, x, rig):
        return self.encode(x) * self.mix(rig).sigmoid()


def samples(rigs, count=4):
    mountings = [frame["x"] for frame in modules.frames(rigs, seed=9)]
    return [{"x": frame["x"], "rig": rig} for rig in mountings for frame in modules.frames(count)]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("rig") / "bundle", {"rig": ["rig"], "seeded": True}
    return edgeexport.convert(Mounted(), samples(1), out, precision="int16", settings=settings)


def test_the_runtime_counts_recomputations(report):
    runtime, frames = edgeexport.Runtime(report), samples(2)
    outputs = [runtime(frame)["output"] for frame in frames]
    assert runtime.rig_updates == 2 and report.estimate.rig_ms > 0
    np.testing.assert_array_equal(edgeexport.Runtime(report)(frames[-1])["output"], outputs[-1])


def test_a_single_rig_is_doubted(report):
    assert any("have the same rig" in note for note in report.notes)


def test_every_output_says_that_the_weights_are_seeded(report, capsys):
    for found in (report, edgeexport.check(report), edgeexport.benchmark(report)):
        assert any("not task accuracy" in note for note in found.to_json()["notes"])
    edgeexport.Runtime(report)
    assert "not task accuracy" in capsys.readouterr().err

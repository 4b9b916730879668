"""Conversion, check and inference over sequences."""

import json

import numpy as np
import pytest
import torch

import edgeexport
from edgeexport.data.sample import Record
from edgeexport.data.sequences import split_sequences
from edgeexport.errors import UserError
from edgeexport.recipe import Recipe
from tests.state import modules
from tests.support import decibels

CELL = {"state": {"hidden": "new_hidden"}, "inputs": {"x": None, "hidden": {"shape": [4, 8]}}}


def sequences(count, length=5, names=("x",)):
    return [[{x: frame[x] for x in names} for frame in modules.frames(length, seed)] for seed in range(count)]


def in_float(module, frames):
    module.reset()
    with torch.no_grad():
        return [module(**{k: torch.from_numpy(x) for k, x in frame.items()}).numpy() for frame in frames]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return edgeexport.convert(modules.LastOutput(), sequences(8), tmp_path_factory.mktemp("state") / "bundle")


def test_a_module_with_a_cache_converts_with_default_settings(report):
    assert report.passed
    figures = {figure.name: figure for figure in report.check.verdict.figures}
    assert figures["free-running output SQNR"].goal == 25
    held_out = json.loads((report.bundle / "split.json").read_text())["held_out"]
    assert held_out == [f"sequence_{s}/sample_{i}" for s in (3, 7) for i in range(5)]
    drift = json.loads((report.bundle / "report.json").read_text())["check"]["drift"]
    assert [(span["first"], span["samples"]) for span in drift] == [(frame, 2) for frame in range(1, 6)]


def test_the_runtime_keeps_and_resets_the_state(report):
    runtime, frames = edgeexport.Runtime(report), sequences(10)[-1]
    first = [runtime(frame)["output"] for frame in frames]
    assert decibels(in_float(modules.LastOutput(), frames), first) > 25
    assert decibels(first[0], runtime(frames[0])["output"]) < 10
    runtime.reset()
    assert not runtime.state
    np.testing.assert_array_equal([runtime(frame)["output"] for frame in frames], first)


def test_run_starts_afresh_in_each_sub_folder(report, tmp_path):
    frames = sequences(1, 11)[0]
    edgeexport.run(report, [frames, frames], tmp_path)
    runtime = edgeexport.Runtime(report)
    last = [runtime(frame)["output"] for frame in frames][-1]
    for folder in ("sequence_0", "sequence_1"):
        np.testing.assert_array_equal(np.load(tmp_path / folder / "sample_10.npz")["output"], last)


def test_check_repeats_the_figures_against_the_file_and_the_module(report):
    expected = [figure.value for figure in report.check.verdict.figures]
    for source in (None, modules.LastOutput()):
        found = edgeexport.check(report, source=source).check.verdict.figures
        np.testing.assert_allclose([figure.value for figure in found], expected, atol=0.01)


def test_float64_times_keep_their_difference(tmp_path):
    data = sequences(9, names=("x", "time"))
    report = edgeexport.convert(modules.Speed(), data[:8], tmp_path / "bundle")
    assert report.passed and "Sub" in {op.op for op in report.estimate.host_ops}
    runtime = edgeexport.Runtime(report)
    found = [runtime(frame)["output"] for frame in data[8]]
    assert decibels(in_float(modules.Speed(), data[8]), found) > 25


def test_explicit_state_that_builds_up_passes_running_free(tmp_path):
    report = edgeexport.convert(modules.Cell(), sequences(4, 20), tmp_path / "bundle", settings=CELL)
    assert report.passed
    assert edgeexport.Runtime(report).bundle.recipe.outputs["new_hidden"].kind == "state"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": {"hidden": "new_hiden"}}, "Did you mean 'new_hidden'"),
        ({"state": {"hiden": "new_hidden"}}, "state.hiden: the model has no such input"),
        ({"state": {"hidden": "inputs.z"}}, "state.hidden: expected one of the inputs x"),
        (
            {"inputs": {"x": None, "hidden": {"shape": [1, 8]}}},
            r"the input is float32 \[1, 8\], but the output",
        ),
    ],
)
def test_wrong_wiring_is_named(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        edgeexport.convert(modules.Cell(), sequences(2), tmp_path / "bundle", settings=CELL | settings)


def split_names(names, samples, **recipe):
    records = [Record(name, dict, sequence=name[0] if "scenes" in recipe else "") for name in names]
    state = {} if recipe else {"a": "b"}
    parts = split_sequences(records, Recipe(model="m", state=state, calibration={"samples": samples}))
    return [[record.name for record in part] for part in parts]


def test_calibration_draws_first_and_late_frames_from_several_sequences():
    calibration, held_out = split_names([f"{s}/{i}" for s in "abcd" for i in range(9)], 2)
    assert calibration == ["a/0", "b/8"] and {name[0] for name in held_out} == {"d"}


def test_a_single_sequence_holds_out_its_end():
    assert split_names(list("012345"), 9) == [list("0123"), list("45")]


def test_scenes_are_held_out_whole_without_state_too():
    calibration, held_out = split_names([f"{s}{i}" for s in "abcd" for i in range(3)], 3, scenes=True)
    assert calibration == ["a0", "b0", "c0"] and held_out == ["d0", "d1", "d2"]

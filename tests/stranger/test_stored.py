"""A bundle and a recipe of format 1 must open in every later release. Never write these files again."""

import shutil
from pathlib import Path

import numpy as np

from tests.stranger.shell import edgeexport

STORED = Path(__file__).with_name("format_1")


def test_the_bundle_runs_checks_and_is_priced(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    edgeexport("run bundle bundle/samples/sample_0.npz -o results")
    found, expected = np.load("results/sample_0.npz"), np.load("expected.npz")
    np.testing.assert_array_equal(found["logits"], expected["logits"])
    edgeexport("check bundle")
    edgeexport("benchmark bundle")


def test_the_recipes_convert(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    edgeexport("convert bundle/recipe.yaml -o again")
    edgeexport("convert recipe.yaml -o written")

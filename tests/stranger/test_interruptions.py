"""Real signals and real write errors, against a bundle that was there before."""

import shutil
import signal
import subprocess
import sys

import pytest

from tests.stranger.shell import edgeexport
from tests.stranger.test_stored import STORED

resource = pytest.importorskip("resource")

# Stops itself as the new bundle, which is complete, is about to take the place of the old.
STOPPED = """
import os, sys
from edgeexport import bundle, cli, staging
staging.publish = lambda *_: os.kill(os.getpid(), int(sys.argv[2]))

@cli.cli.command(context_settings={"allow_extra_args": True})
def write():
    with bundle.writing("out") as draft:
        (draft.path / bundle.MODEL).write_text("new")

cli.main()
"""


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return contents(shutil.copytree(STORED / "bundle", tmp_path / "out"))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal(tmp_path, earlier, number, code):
    assert subprocess.run([sys.executable, "-c", STOPPED, "write", str(int(number))]).returncode == code
    assert contents(tmp_path / "out") == earlier
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("most_bytes", [100, 3000, 12000], ids=["samples", "graphs", "report"])
def test_a_disk_that_takes_no_more(tmp_path, earlier, most_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        result = edgeexport("convert out/recipe.yaml -o out", 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in result.stderr
    assert contents(tmp_path / "out") == earlier
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]

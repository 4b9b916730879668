import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from edgeexport import UserError, bundle, staging

FILES = (bundle.MODEL, bundle.RECIPE, bundle.SPLIT)


def write(path, text, then=lambda: None):
    with bundle.writing(path) as draft:
        for name in FILES:
            (draft.path / name).write_text(text)
        then()


def content(path):
    return {(path / name).read_text() for name in FILES}


@pytest.mark.parametrize("atomic", [True, False])
def test_a_bundle_is_replaced_and_the_users_files_in_it_stay(tmp_path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    write(tmp_path / "out", "old")
    (tmp_path / "out/parts").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    write(tmp_path / "out", "new")
    assert content(tmp_path / "out") == {"new"}
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert not (tmp_path / "out/parts").exists()
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize(
    ("error", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Disk full"), UserError)],
)
def test_an_interrupted_write_leaves_the_earlier_bundle(tmp_path, error, seen):
    def fail():
        raise error

    write(tmp_path / "out", "old")
    with pytest.raises(seen):
        write(tmp_path / "out", "new", fail)
    assert content(tmp_path / "out") == {"old"}
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_other_folders_are_never_replaced(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    for path in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(UserError, match="not a bundle"):
            write(path, "new")
    assert (tmp_path / "model.onnx").read_text() == "mine"


def test_two_writers_do_not_mix(tmp_path):
    both_written = Barrier(2, timeout=30)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda text: write(tmp_path / "out", text, both_written.wait), "ab"))
    assert content(tmp_path / "out") in ({"a"}, {"b"})


def test_only_abandoned_workspaces_are_cleaned_up(tmp_path):
    with staging.workspace(tmp_path / "out") as busy:
        abandoned = tmp_path / ".out.partial-killed"
        abandoned.mkdir()
        for folder in (busy, abandoned):
            os.utime(folder, (0, 0))
        write(tmp_path / "out", "new")
        assert busy.exists() and not abandoned.exists()

import shutil
import sys
from pathlib import Path

import pytest

from tests.front.tiny import write_images


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory: a user's project with photos. What is imported from it is forgotten after."""
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "my 项目")
    write_images(folder / "photos", 8, (64, 48))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") if module else ""):
            del sys.modules[name]

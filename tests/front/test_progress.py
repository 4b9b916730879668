import io

import pytest
from rich.console import Console

from edgeexport import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_a_file_name_stays_text(monkeypatch, terminal):
    stream = io.StringIO()
    monkeypatch.setattr(progress, "console", Console(file=stream, force_terminal=terminal, markup=False))
    assert list(progress.track([1, 2], "Running net[v2]\x1b[2J.onnx")) == [1, 2]
    assert "net[v2]" in stream.getvalue() and "\x1b[2J" not in stream.getvalue()

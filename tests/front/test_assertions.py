"""Only a test that guards nothing but an exception may be answered from the first sample."""

import runpy

import pytest

from edgeexport import UserError
from tests.front.test_capture import Apply
from tests.front.tiny import captured, noise

CHECKS = "def f(x):\n    if x.abs().sum() < 0:\n        raise ValueError\n    return x.relu()\n"
BRANCHES = "def f(x):\n    if x.abs().sum() < 0:\n        return -x\n    return x.relu()\n"
MAY_RETURN = (
    "def f(x):\n    if x.abs().sum() < 0:\n        if x.ndim == 2:\n            return -x\n"
    "        raise ValueError\n    return x.relu()\n"
)


def capture_file(path, text):
    path.write_text(text)
    return captured(Apply(runpy.run_path(str(path))["f"]), noise(1, x=(1, 4))[0])


def test_a_check_that_is_edited_into_a_branch_is_not_frozen(tmp_path):
    capture_file(tmp_path / "net.py", CHECKS)
    with pytest.raises(UserError, match="from a tensor's values"):
        capture_file(tmp_path / "net.py", BRANCHES)


def test_a_branch_that_may_return_before_it_raises_is_not_frozen(tmp_path):
    with pytest.raises(UserError, match="from a tensor's values"):
        capture_file(tmp_path / "net.py", MAY_RETURN)

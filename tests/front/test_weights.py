import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from edgeexport import UserError
from edgeexport.capture.weights import load_weights
from tests.front.tiny import Classifier, classifier


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state, "args": argparse.Namespace(lr=1e-4), "best": np.float64(0.4)},
        lambda state: {"state_dict": {f"module.{k}": x for k, x in state.items()}, "meta": {"a": np.ones(2)}},
        lambda state: {key: x.half() for key, x in state.items() if x.is_floating_point()},
    ],
)
def test_checkpoints_as_trainers_save_them(tmp_path, wrap):
    trained, model = classifier(), Classifier()
    torch.save(wrap(trained.state_dict()), tmp_path / "w.pth")
    load_weights(model, str(tmp_path / "w.pth"))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), atol=2e-3, rtol=0)


def test_weights_that_do_not_fit_list_the_keys(tmp_path):
    state, file = classifier().state_dict(), tmp_path / "w.safetensors"
    safetensors.torch.save_file(state, file)
    with pytest.raises(UserError, match=r"size mismatch for head\.weight"):
        load_weights(Classifier(3), str(file))
    state["fc.bias"] = state.pop("head.bias")
    safetensors.torch.save_file(state, file)
    with pytest.raises(UserError, match=r"lacks 1 keys \(head\.bias\).*\(fc\.bias\)"):
        load_weights(Classifier(), str(file))


def test_pickled_code_does_not_run(tmp_path):
    torch.save({"model": classifier().state_dict(), "x": Touch(tmp_path / "ran")}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="could run code"):
        load_weights(Classifier(), str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


def test_what_the_caller_has_allowed_torch_to_load_stays_allowed(tmp_path):
    torch.save(classifier().state_dict(), tmp_path / "net.pth")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        load_weights(Classifier(), str(tmp_path / "net.pth"))
        assert set(torch.serialization.get_safe_globals()) == before

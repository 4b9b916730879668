"""Memory in a module's attributes becomes explicit state of one graph."""

import numpy as np
import pytest
import torch

from edgeexport.capture.load import capture
from edgeexport.capture.module import ModuleSource
from edgeexport.capture.source import NEXT, GraphRunner
from edgeexport.errors import UserError
from tests.state import modules


def inputs(kind, frame):
    return frame if kind is modules.Speed else {"x": frame["x"]}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (modules.LastOutput, ["cache"]),
        (modules.Average, ["mean"]),
        (modules.Queue, ["past.0", "past.1", "past.2"]),
        (modules.Window, ["rows.after_1", "rows"]),
        (modules.Speed, ["last.0", "last.1"]),
    ],
)
def test_one_graph_equals_the_module_on_five_frames_a_reset_and_five_more(kind, names):
    source, module = ModuleSource(kind()), kind()
    example = inputs(kind, modules.frames(1)[0])
    initial = source.expose_memory(example)
    assert list(initial) == [f"memory.{name}" for name in (*names, "frames")]
    run = GraphRunner(capture(source, example | initial), "the graph")
    for seed in (1, 2):
        state = initial
        module.reset()
        for frame in modules.frames(5, seed):
            found = run(inputs(kind, frame) | state)
            with torch.no_grad():
                expected = module(**{k: torch.from_numpy(x) for k, x in inputs(kind, frame).items()})
            np.testing.assert_allclose(found["output"], expected, atol=1e-5)
            state = {name: found[NEXT + name] for name in state}


def test_a_cached_constant_is_no_state():
    assert ModuleSource(modules.Cached()).expose_memory({"x": modules.frames(1)[0]["x"]}) == {}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (modules.Counting, "'count', and not in tensors alone"),
        (modules.Endless, "'past'.*still changes shape"),
    ],
)
def test_memory_that_no_graph_can_hold_is_named(kind, message):
    with pytest.raises(UserError, match=message):
        ModuleSource(kind()).expose_memory({"x": modules.frames(1)[0]["x"]})

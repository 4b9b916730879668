import numpy as np
import onnx_ir as ir
import pytest
import torch

from edgeexport.errors import UserError
from edgeexport.ops import Executor, lookup, open_session, operands
from tests.ops.cases import CASES, X, case
from tests.ops.graphs import build, noise, single


@pytest.mark.parametrize("name", CASES)
def test_float_kernel_agrees_with_onnx_runtime(name):
    model, feeds = case(name)
    copies = {key: x.copy() for key, x in feeds.items()}
    found = Executor(model.graph).run({key: torch.from_numpy(x) for key, x in feeds.items()})
    for result, expected in zip(found.values(), open_session(model).run(None, copies), strict=True):
        np.testing.assert_allclose(result.numpy(), expected, 1e-4, 1e-5, strict=True)
    np.testing.assert_equal(feeds, copies)


def test_gradients_reach_what_a_step_puts_in():
    feeds = {"x": noise(3, 4)}
    model = build([("Gemm", "x,w", "a", {}), ("Relu", "a", "y", {})], feeds, {"w": noise(4, 5)})
    nudge = torch.zeros(3, 5, requires_grad=True)

    def step(node, inputs, compute):
        return [y + nudge if node.op_type == "Gemm" else y for y in compute(inputs)]

    Executor(model.graph).run(feeds, step)["y"].sum().backward()
    np.testing.assert_array_equal(nudge.grad, feeds["x"] @ noise(4, 5) > 0)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("LRN", [X], {"size": 3}),
        ("Resize", [X, None, np.float32([1, 1, 0.5, 0.5])], {"mode": "linear", "antialias": 1}),
        ("GridSample", [X, noise(1, 2, 2, 2)], {"mode": "cubic"}),
        ("Pow", [np.abs(X), X], {"computed": 2}),
        ("MaxPool", [X], {"kernel_shape": [2, 2], "results": 2}),
    ],
)
def test_what_the_table_lacks_runs_in_onnx_runtime(op, inputs, options):
    model, feeds = single(op, inputs, **options)
    assert lookup(model.graph[0]) is None
    found = Executor(model.graph).run(feeds)
    np.testing.assert_equal([y.numpy() for y in found.values()], open_session(model).run(None, feeds))


def test_an_op_that_nothing_runs_is_named():
    model, feeds = single("Relu", [X])
    model.graph[0].op_type = "Mystery"
    with pytest.raises(UserError, match=r"Relu_y0.*Mystery"):
        Executor(model.graph).run(feeds)


@pytest.mark.parametrize(
    ("name", "positions", "macs"),
    [
        ("Conv", (0, 1), 16 * 6 * 7 * 8 * 9),
        ("Conv-depthwise", (0, 1), 8 * 6 * 7 * 9),
        ("ConvTranspose", (0, 1), 8 * 6 * 7 * 4 * 16),
        ("Gemm", (0, 1), 10 * 16 * 24),
        ("MatMul", (0, 1), 8 * 6 * 7 * 5),
        ("Where", (1, 2), 0),
        ("Pad-constant", (0,), 0),
        ("ScatterND", (0, 2), 0),
        ("And", (), 0),
    ],
)
def test_operands_and_work(name, positions, macs):
    node = case(name)[0].graph[0]
    assert (operands(node), lookup(node).macs(node)) == (positions, macs)


def test_constants_are_those_of_the_time_of_building():
    model, feeds = single("Add", [X, np.float32(1)])
    executor = Executor(model.graph)
    model.graph.initializers["x1"].const_value = ir.tensor(np.float32(2))
    np.testing.assert_array_equal(executor.run(feeds)["y0"], X + 1)

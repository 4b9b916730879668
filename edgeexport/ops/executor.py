"""Runs a graph on the op table's torch kernels: differentiable, and on any device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from edgeexport.errors import UserError
from edgeexport.graph import GUARD, OPSET, attributes
from edgeexport.ops.op import as_tuple
from edgeexport.ops.segments import segments
from edgeexport.ops.session import open_session
from edgeexport.ops.table import lookup

Compute = Callable[[Sequence[Any]], tuple[Tensor, ...]]
Step = Callable[[ir.Node, list[Any], Compute], Sequence[Tensor]]
"""Called with a node, its input tensors (None where absent) and its kernel, in place of the kernel."""


def float_kernel(node: ir.Node, device: str | torch.device = "cpu") -> Compute:
    op, attrs = lookup(node), attributes(node)
    if op is None:
        return _Fallback(node, device)
    guard = node.metadata_props.get(GUARD)

    def compute(inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        if guard is not None and inputs[1].any():
            raise UserError(guard)
        return as_tuple(op.kernel(attrs, *inputs))

    return compute


class _Fallback:
    """A node outside the table, run by ONNX Runtime and so without gradient."""

    def __init__(self, node: ir.Node, device: str | torch.device) -> None:
        self.node, self.device = node, device
        self.session: Any = None

    def __call__(self, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        feeds = {f"in{i}": x.detach().cpu().numpy() for i, x in enumerate(inputs) if x is not None}
        if self.session is None:
            self.session = self._open(feeds)
        return tuple(torch.as_tensor(y, device=self.device) for y in self.session.run(None, feeds))

    def _open(self, feeds: Mapping[str, np.ndarray]) -> Any:
        node = self.node
        values = {name: ir.val(name, ir.DataType.from_numpy(x.dtype)) for name, x in feeds.items()}
        inputs = [values.get(f"in{i}") for i in range(len(node.inputs))]
        outputs = [ir.Value(name=f"out{i}", type=value.type) for i, value in enumerate(node.outputs)]
        copy = ir.Node(node.domain, node.op_type, inputs, list(node.attributes.values()), outputs=outputs)
        opsets = {"": OPSET, **(node.graph.opset_imports if node.graph is not None else {})}
        graph = ir.Graph(list(values.values()), outputs, nodes=[copy], opset_imports=opsets, name="host")
        try:
            return open_session(ir.Model(graph, ir_version=10))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UserError(
                f"Node '{node.name}' ({node.op_type}): expected an op that edgeexport or ONNX Runtime can "
                f"run, but ONNX Runtime says: {error}. Express it with standard ONNX ops."
            ) from error


def last_uses(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """For each node, the values that nothing needs once it has run."""
    last = {value: node for node in graph for value in (*node.inputs, *node.outputs) if value is not None}
    dead: dict[ir.Node, list[ir.Value]] = {node: [] for node in graph}
    for value, node in last.items():
        if not value.is_graph_output():
            dead[node].append(value)
    return dead


class _Instruction(NamedTuple):
    node: ir.Node
    sources: tuple[ir.Value | None, ...]
    compute: Compute
    dead: list[ir.Value]


class Executor:
    """A graph ready to run, with a copy of its constants as they were when it was built.

    Of a large graph, only the tensors between `segments` wait for a backward pass, which computes the others
    again. So a `step` must give the same results, and do no harm, when it is called again for a node.
    """

    def __init__(self, graph: ir.Graph, device: str | torch.device = "cpu") -> None:
        self.graph, self.device = graph, device
        self.constants = {value: self._snapshot(value) for value in graph.initializers.values()}
        dead = last_uses(graph)
        self._segments = [
            [_Instruction(node, tuple(node.inputs), float_kernel(node, device), dead[node]) for node in nodes]
            for nodes in segments(dead)
        ]

    def _snapshot(self, value: ir.Value) -> Tensor:
        assert value.const_value is not None
        tensor = torch.tensor(value.const_value.numpy(), device=self.device)
        is_filter = tensor.ndim == 4 and any(user.op_type == "Conv" for user in value.consumers())
        return tensor.contiguous(memory_format=torch.channels_last) if is_filter else tensor

    def run(self, feeds: Mapping[str, Tensor | np.ndarray], step: Step | None = None) -> dict[str, Tensor]:
        live = dict(self.constants)
        for value in self.graph.inputs:
            if value not in live:
                x = feeds[str(value.name)]
                live[value] = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))).to(self.device)
        for segment in self._segments:
            if torch.is_grad_enabled() and segment is not self._segments[-1]:
                live = checkpoint(_run_on_copy, segment, live, step, use_reentrant=False)
            else:
                _run(segment, live, step)
        return {str(value.name): live[value] for value in self.graph.outputs}


def _run(segment: list[_Instruction], live: dict[ir.Value, Tensor], step: Step | None) -> None:
    for node, sources, compute, dead in segment:
        inputs = [None if value is None else live[value] for value in sources]
        results = compute(inputs) if step is None else step(node, inputs, compute)
        live.update(zip(node.outputs, results, strict=True))
        for value in dead:
            del live[value]


def _run_on_copy(
    segment: list[_Instruction], start: dict[ir.Value, Tensor], step: Step | None
) -> dict[ir.Value, Tensor]:
    live = dict(start)
    _run(segment, live, step)
    return live

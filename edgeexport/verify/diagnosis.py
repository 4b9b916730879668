"""Which ops do the damage, found from the float graph and the quantized program alone.

An op's own error is what the emulator wrote, less what the float op makes of the emulator's inputs. The
gradient of the judge's features along a random direction tells how much of it reaches the task, for all ops
in one backward pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from edgeexport.graph import Arrays, is_constant, origin, size
from edgeexport.npu.emulator import Emulator
from edgeexport.npu.program import ACTIVATIONS
from edgeexport.ops import Executor
from edgeexport.ops.executor import Compute, float_kernel
from edgeexport.progress import note
from edgeexport.verify.causes import Cause, LocalOp, Reason, explain
from edgeexport.verify.judge import Judge
from edgeexport.verify.trace import Observed, observe
from edgeexport.verify.weights import WrongWeights

DIRECTIONS = 4  # for each sample
LARGEST_GRAPH = 2**30  # elements in all tensors, each of which takes about 8 bytes during a diagnosis
SUSPECTS = 5
LEAST_SHARE = 0.03


@dataclass(frozen=True)
class Suspect:
    node: str
    op: str
    module: str
    source: str
    share: float  # of the damage, from 0 to 1
    reason: Reason
    tensor: str
    detail: str
    setting: str


def diagnose(
    executor: Executor,
    emulator: Emulator,
    judge: Judge,
    feeds: Iterable[Arrays],
    wrong_weights: Sequence[WrongWeights] = (),
) -> list[Suspect]:
    """The ops to blame on these samples, the worst first. `executor` runs the float graph."""
    graph = emulator.program.model.graph
    if sum(size(x) for node in graph if node.op_type != "Reshape" for x in node.outputs) > LARGEST_GRAPH:
        note("The graph is too large to diagnose. See the error along the graph, or a smaller --shape.")
        feeds = []
    twins = {node.name: node for node in graph}
    generator = torch.Generator().manual_seed(0)
    totals: dict[ir.Node, float] = defaultdict(float)
    causes: dict[ir.Node, tuple[float, Cause]] = {}
    for sample in feeds:
        run = _Run(executor, observe(emulator, sample))
        damages = run.damages(judge, sample, generator)
        for rank, (value, damage) in enumerate(sorted(damages.items(), key=lambda item: -item[1])):
            node = run.owner(value)
            totals[node] += damage
            if rank < 2 * SUSPECTS and damage > causes.get(node, (0.0,))[0]:
                cause = explain(run.local_op(value), run.seen, twins.get(node.name), emulator.program)
                causes[node] = damage, cause
    whole = sum(totals.values()) or 1.0
    ranked = sorted(causes, key=lambda node: -totals[node])
    # Damaged weights come first: they also make the ops after them clip, which is no fault of those.
    remedy = "convert again: model.onnx was changed after it was written"
    blamed = {x.node: Cause("weights", str(x.node.outputs[0].name), str(x), remedy) for x in wrong_weights}
    for rank, node in enumerate(ranked):
        if rank == 0 or totals[node] >= LEAST_SHARE * whole:
            blamed.setdefault(node, causes[node][1])
    return [
        Suspect(str(node.name), node.op_type, **vars(origin(node)), share=totals[node] / whole, **vars(cause))
        for node, cause in list(blamed.items())[:SUSPECTS]
    ]


class _Run:
    """The float graph beside one run of the emulator."""

    def __init__(self, executor: Executor, seen: dict[str, Observed]) -> None:
        self.executor, self.seen = executor, seen

    def owner(self, value: ir.Value) -> ir.Node:
        """The op that wrote a tensor: an absorbed activation is part of the op before it."""
        node = value.producer()
        assert node is not None
        source = node.inputs[0] if node.op_type in ACTIVATIONS else None
        return node if source is None or source.name in self.seen else source.producer() or node

    def local_op(self, value: ir.Value) -> LocalOp:
        node, last = self.owner(value), value.producer()
        assert last is not None

        def compute(inputs: Sequence[Any]) -> Tensor:
            if last is not node:
                inputs = [float_kernel(node)(inputs)[0], *map(self._emulated, last.inputs[1:])]
            return float_kernel(last)(inputs)[last.outputs.index(value)]

        return LocalOp(node, compute, [self._emulated(source) for source in node.inputs], value)

    def _emulated(self, value: ir.Value | None) -> Tensor | None:
        if value is None or is_constant(value):
            return None if value is None else self.executor.constants[value]
        return torch.tensor(self.seen[str(value.name)].real())

    def _own_error(self, value: ir.Value, like: Tensor) -> Tensor | None:
        """None where the two graphs do not correspond."""
        if value.name not in self.seen or self.seen[value.name].array.shape != like.shape:
            return None
        if not all(x is None or is_constant(x) or x.name in self.seen for x in self.owner(value).inputs):
            return None
        op = self.local_op(value)
        error = torch.tensor(self.seen[value.name].real()) - op.compute(op.inputs)
        return error.nan_to_num(0, 0, 0).bfloat16()  # one is kept for every tensor of the graph

    def damages(self, judge: Judge, feeds: Arrays, generator: torch.Generator) -> dict[ir.Value, float]:
        """The squared change of the features that each tensor's own error causes."""
        damages: dict[ir.Value, float] = {}
        errors: dict[ir.Value, Tensor] = {}
        anchor = torch.zeros((), requires_grad=True)

        def weigh(value: ir.Value, gradient: Tensor | None) -> None:
            if gradient is not None:
                change = float((gradient * errors[value]).nan_to_num(0, 0, 0).sum())
                damages[value] = damages.get(value, 0.0) + change**2

        def step(node: ir.Node, inputs: list[Any], compute: Compute) -> list[Tensor]:
            results = list(compute(inputs))
            for index, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
                error = self._own_error(value, result) if result.is_floating_point() else None
                if error is not None and error.any():
                    errors[value] = error
                    results[index] = result if result.requires_grad else result + anchor
                    results[index].register_hook(partial(weigh, value))
            return results

        with torch.enable_grad():
            features = judge.features(self.executor.run(feeds, step))
        for _ in range(DIRECTIONS if features.requires_grad else 0):
            features.backward(torch.randn(features.shape, generator=generator), retain_graph=True)
        return damages or self._relative(errors)

    def _relative(self, errors: dict[ir.Value, Tensor]) -> dict[ir.Value, float]:
        """Where no gradient arrives, as with integer outputs, each error counts against its own tensor."""
        powers = {value: float((self.seen[str(value.name)].real() ** 2).sum()) for value in errors}
        return {x: float(error.float().square().sum()) / (powers[x] or 1.0) for x, error in errors.items()}

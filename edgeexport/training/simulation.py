"""A program on the differentiable executor: it rounds and saturates wherever the NPU does."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from edgeexport.encoding import Encoding
from edgeexport.graph import Arrays, Edge
from edgeexport.npu.program import Program
from edgeexport.ops import Executor, lookup
from edgeexport.ops.executor import Compute


class _Rounding(torch.autograd.Function):
    """Q and DQ. The gradient passes straight through, except where a value saturates.

    The scale's gradient is that of Esser et al., Learned Step Size Quantization, 2020.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, low: int, high: int) -> Tensor:
        exact = (x / scale.to(x.dtype)).nan_to_num_()
        result = exact.round().clamp_(low, high).mul_(scale)
        context.save_for_backward(exact, *(result, scale) if context.needs_input_grad[1] else ())
        context.limits = low - 0.5, high + 0.5
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        exact, *learnt = context.saved_tensors
        passed = torch.ops.aten.hardtanh_backward(gradient, exact, *context.limits)  # masks in one pass
        if not learnt:
            return passed, None, None, None
        result, scale = learnt
        return passed, (gradient * result).div_(scale).addcmul_(passed, exact, value=-1).sum(), None, None


def _only_moves(node: ir.Node, program: Program) -> bool:
    """Whether the node's results are rounded already. A Pad's fill need not be."""
    op, read = lookup(node), program.read.get((node, 0))
    keeps = op is not None and op.keeps_encoding and node.op_type != "Pad"
    return keeps and all(program.stored.get(value) == read for value in node.outputs)


class Simulation:
    def __init__(self, program: Program, device: str) -> None:
        self._program, self._executor = program, Executor(program.model.graph, device)
        self._constants = {
            edge: torch.tensor(program.read[edge].dequantize(integers), device=device)
            for edge, integers in program.integers.items()
        }
        self._moves = {node for node in program.model.graph if _only_moves(node, program)}
        activations = [encoding for edge, encoding in program.read.items() if edge not in program.integers]
        self._scales = {
            encoding: torch.tensor(encoding.scale, device=device)
            for encoding in (*activations, *program.stored.values())
        }

    def run(
        self, feeds: Arrays, constants: Mapping[Edge, Tensor], scales: Mapping[Encoding, Tensor]
    ) -> dict[str, Tensor]:
        """`constants`, as real numbers, and `scales` stand in for the program's own."""
        program = self._program
        constants, scales = {**self._constants, **constants}, {**self._scales, **scales}

        def rounded(x: Tensor, encoding: Encoding | None) -> Tensor:
            if encoding is None:
                return x
            low, high = (limit - int(encoding.zero_point) for limit in encoding.limits)
            return _Rounding.apply(x, scales[encoding], low, high)

        def step(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Tensor]:
            for index, value in enumerate(node.inputs):
                if (node, index) in constants:
                    inputs[index] = constants[node, index]
                elif value is not None and program.read.get((node, index)) != program.stored.get(value):
                    inputs[index] = rounded(inputs[index], program.read.get((node, index)))
            if node in self._moves:
                return compute(inputs)
            results = zip(node.outputs, compute(inputs), strict=True)
            return [rounded(y, program.stored.get(value)) for value, y in results]

        return self._executor.run(feeds, step)

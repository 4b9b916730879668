"""A program on the differentiable executor: it rounds and saturates wherever the NPU does."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from edgeexport.encoding import Encoding
from edgeexport.graph import Arrays, Edge
from edgeexport.npu.program import Program
from edgeexport.ops import Executor
from edgeexport.ops.executor import Compute


class _Rounding(torch.autograd.Function):
    """Q and DQ. The gradient passes straight through, except where a value saturates.

    The scale's gradient is that of Esser et al., Learned Step Size Quantization, 2020.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, low: int, high: int) -> Tensor:
        exact = (x / scale.to(x.dtype)).nan_to_num_()
        rounded = exact.round()
        levels = rounded.clamp(low, high)
        inside = levels == rounded
        context.save_for_backward(inside, levels - exact * inside if context.needs_input_grad[1] else None)
        return levels.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inside, slope = context.saved_tensors
        return gradient * inside, None if slope is None else (gradient * slope).sum(), None, None


class Simulation:
    def __init__(self, program: Program, device: str) -> None:
        self._program, self._executor = program, Executor(program.model.graph, device)
        self._constants = {
            edge: torch.tensor(program.read[edge].dequantize(integers), device=device)
            for edge, integers in program.integers.items()
        }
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
            results = zip(node.outputs, compute(inputs), strict=True)
            return [rounded(y, program.stored.get(value)) for value, y in results]

        return self._executor.run(feeds, step)

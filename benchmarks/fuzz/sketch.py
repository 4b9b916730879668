"""A graph that is run on one sample while it grows, so that every tensor's shape and size are known."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.networks.net import Net
from edgeexport.graph import Arrays, shape
from edgeexport.ops.executor import float_kernel

T = TypeVar("T")
Operand = ir.Value | np.ndarray | float | list[int] | None


class Sketch:
    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.net = random, Net()
        self.tensors: list[ir.Value] = []  # that later ops may read
        self.extras: list[ir.Value] = []  # further outputs, such as indices
        self.seen: dict[ir.Value, torch.Tensor] = {}
        self._draws: dict[str, Callable[[], np.ndarray]] = {}
        self._weights: dict[tuple[int, ...], ir.Value] = {}

    def pick(self, *options: T) -> T:
        return options[self.random.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def below(self, limit: int) -> int:
        return int(self.random.integers(limit))

    def normal(self, *dims: int) -> np.ndarray:
        return np.asarray(self.random.standard_normal(dims), np.float32)

    def magnitude(self, x: ir.Value) -> float:
        return float(self.seen[x].double().square().mean().sqrt()) or 1.0

    def sample(self) -> Arrays:
        return {name: draw() for name, draw in self._draws.items()}

    def input(self, *dims: int) -> ir.Value:
        scale, mean = self.pick(1, 1, 1, 1, 1e-4, 50, 1e4), self.pick(0, 0, 0, 0.5, -3)
        x = self.net.input(*dims)
        draw = self._draws[str(x.name)] = lambda: (self.normal(*dims) + mean) * np.float32(scale)
        self.seen[x] = torch.tensor(draw())
        return x

    def constant(self, array: np.ndarray) -> ir.Value:
        value = self.net.constant(array)
        self.seen[value] = torch.tensor(array)
        return value

    def weight(self, *dims: int, scale: float = 1.0) -> ir.Value:
        """At times shared with an earlier op, or with rows that are zero or of very unlike sizes."""
        if dims not in self._weights or self.chance(0.6):
            array = self.normal(*dims) * np.float32(scale)
            if dims and self.chance(0.2):
                array *= 10 ** self.random.uniform(-2, 1, (dims[0], *[1] * (len(dims) - 1)))
            if dims and dims[0] > 2 and self.chance(0.1):
                array[self.below(dims[0])] = 0
            self._weights[dims] = self.constant(array)
        return self._weights[dims]

    def op(self, op_type: str, *inputs: Operand, **attrs: Any) -> ir.Value:
        return self.ops(op_type, 1, inputs, attrs)[0]

    def ops(
        self, op_type: str, results: int, inputs: Sequence[Operand], attrs: dict[str, Any]
    ) -> Sequence[ir.Value]:
        """Numbers become float32 constants, and lists int64 ones."""
        values = [
            x
            if x is None or isinstance(x, ir.Value)
            else self.constant(np.asarray(x, np.float32 if isinstance(x, int | float) else None))
            for x in inputs
        ]
        name = f"{op_type}_{len(self.net.graph)}"
        outputs = [ir.Value(name=f"{name}_out{index}") for index in range(results)]
        node = ir.node(op_type, values, attrs, outputs=outputs, name=name)
        self.net.graph.append(node)
        for value, y in zip(outputs, float_kernel(node)([x and self.seen[x] for x in values]), strict=True):
            self.seen[value] = y
            value.shape, value.dtype = ir.Shape(y.shape), ir.DataType.from_numpy(y.numpy().dtype)
        return outputs

    def unit(self, x: ir.Value) -> ir.Value:
        """Scaled to about one, for functions that are flat or chaotic elsewhere."""
        size = self.magnitude(x)
        return x if 0.3 < size < 3 else self.op("Mul", x, 1 / size)

    def at_rank(self, x: ir.Value, rank: int) -> ir.Value:
        dims = list(shape(x))
        while len(dims) > rank:
            axis = self.below(len(dims) - 1)
            dims[axis : axis + 2] = [dims[axis] * dims[axis + 1]]
        while len(dims) < rank:
            factor = next((n for n in (2, 3) if dims and dims[-1] % n == 0), 0)
            dims = [*dims[:-1], factor, dims[-1] // factor] if factor and self.chance(0.5) else [1, *dims]
        return x if tuple(dims) == shape(x) else self.op("Reshape", x, dims)

    def partner(self, x: ir.Value) -> ir.Value:
        """What broadcasts to `x`: another tensor or itself, a new input, or a constant."""
        dims = shape(x)
        fitting = [
            y
            for y in self.tensors
            if len(shape(y)) <= len(dims)
            and all(n in (1, m) for n, m in zip(shape(y)[::-1], dims[::-1], strict=False))
            and (y is not x or self.chance(0.2))
        ]
        if fitting and self.chance(0.7):
            return self.pick(*fitting)
        reduced = [self.pick(1, n) for n in dims[self.below(len(dims) + 1) :]]
        if reduced and self.chance(0.25):
            return self.input(*reduced)
        return self.weight(*reduced, scale=self.magnitude(x))

"""Exact products of integer matrices, from the processor's fastest exact multiply of bytes."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from edgeexport.ops.fixed import Format

FLOAT32_TERMS = 1024  # so many products of signed bytes sum to at most 2**24, which float32 holds exactly
INT32_TERMS = (1 << 17) - 1  # and so many to less than 2**31


@cache
def has_byte_instructions() -> bool:
    """Whether `torch._int_mm` runs on dot-product instructions. Without them it is slow, or saturates."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
        return False
    # The libraries can be told to avoid instructions that the processor has.
    extremes = torch.tensor([127, -128], dtype=torch.int8).repeat(32)[:, None].repeat(1, 64)
    return torch._int_mm(extremes, extremes.T).double().equal(extremes.double() @ extremes.T.double())


def is_exact_in_float32(depth: int, a: Format, b: Format) -> bool:
    """Whether every sum of `depth` products of centered bytes stays within 2**24.

    Only bytes: torch can be told to round float32 operands to bfloat16, which holds no more.
    """
    largest = [128 + float(operand.zero.abs().max()) for operand in (a, b)]
    return a.bits == b.bits == 8 and depth * largest[0] * largest[1] <= 1 << 24


def _planes(x: Tensor) -> list[tuple[int, Tensor]]:
    """Signed bytes with their weights. Those of an int16 add up to 128 less than it."""
    if x.dtype == torch.int8:
        return [(1, x)]
    return [(256, (x >> 8).to(torch.int8)), (1, x.to(torch.int8) ^ -128)]


def _bytes_times(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies bytes [M, K] by these bytes [N, K]."""
    columns, depth = weights.shape
    if has_byte_instructions() and 1 < depth <= INT32_TERMS and columns > 1:
        transposed = weights.T.contiguous()
        # A single row may carry any stride, which the library would take for its pitch.
        return lambda x: torch._int_mm(x.reshape(-1).view(x.shape), transposed)

    def in_float32(x: Tensor) -> Tensor:
        pairs = zip(x.split(FLOAT32_TERMS, 1), weights.split(FLOAT32_TERMS, 1), strict=True)
        first, *others = (a.float() @ b.float().T for a, b in pairs)
        return sum(others, first.double()) if others else first

    return in_float32


class Product:
    """`(x - x_zero) @ (weights - weight_zero).T` for x [M, K] and weights [N, K], without rounding.

    It is `total(partial_sums(x)) + correction`: in two steps, so that the second can work on pieces that
    fit the cache, and with a constant left over that can join the bias.
    """

    def __init__(self, weights: Tensor, weight_zero: Tensor, x_bits: int, x_zero: int) -> None:
        planes = _planes(weights)
        # What each operand exceeds the sum of its planes by, once centered.
        x_rest = (128 if x_bits == 16 else 0) - x_zero
        weight_rest = (128 if len(planes) == 2 else 0) - weight_zero
        self.correction = x_rest * sum(weight * _row_sums(p) for weight, p in planes) if x_rest else 0
        self._weight_rest = weight_rest if weight_rest.any() else None
        if self._weight_rest is not None:
            self.correction = self.correction - x_zero * weights.shape[1] * weight_rest
        self._multiplies = [(weight, _bytes_times(plane)) for weight, plane in planes]
        # An int16 times a row of weights is at most 2**15 + 128 times the row's absolute sum.
        self._joins = x_bits == 16 and all(_row_sums(p.short().abs()).max() < 65000 for _, p in planes)

    def partial_sums(self, x: Tensor) -> tuple[list[tuple[int, Tensor]], Tensor | None]:
        """The planes' products with their weights, and the rows' own sums where those are needed."""
        sums, planes = [], _planes(x)
        for weight, multiply in self._multiplies:
            parts = [(weight * factor, multiply(plane)) for factor, plane in planes]
            if self._joins and parts[0][1].dtype == torch.int32:
                parts = [(weight, parts[1][1].add_(parts[0][1], alpha=256))]
            sums += parts
        return sums, None if self._weight_rest is None else _row_sums(x)[:, None]

    def total(self, partial: tuple[list[tuple[int, Tensor]], Tensor | None], rows: slice) -> Tensor:
        """These rows, in float64."""
        (*others, (_, last)), row_sums = partial  # the last is that of the lowest bytes
        total = last[rows].double()
        for weight, part in others:
            total.add_(part[rows].double(), alpha=weight)
        if row_sums is not None and self._weight_rest is not None:
            total.addcmul_(row_sums[rows], self._weight_rest)
        return total


def _row_sums(x: Tensor) -> Tensor:
    fits = x.shape[1] < 1 << 16
    return x.sum(1, dtype=torch.int32 if fits else torch.int64).double()

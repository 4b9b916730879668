"""How integers stand for real numbers: `real = scale * (integer - zero_point)`."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Encoding:
    """The operands of a QuantizeLinear node. The type of `zero_point` is the type of the integers."""

    scale: np.ndarray  # float32; a scalar, or one value for each index of `axis`
    zero_point: np.ndarray  # of the same shape
    axis: int | None = None

    @property
    def bits(self) -> int:
        return 8 * self.zero_point.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        info = np.iinfo(self.zero_point.dtype)
        return int(info.min), int(info.max)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.scale.tobytes(), self.zero_point.tobytes(), self.zero_point.dtype, self.axis

    def broadcast(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Scale and zero point, shaped to broadcast against a tensor of that rank."""
        if self.axis is None:
            return self.scale, self.zero_point
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        return self.scale.reshape(shape), self.zero_point.reshape(shape)

    def widened(self) -> "Encoding":
        """The 16-bit encoding that holds the numbers of this 8-bit one in its high byte."""
        wide = np.dtype(f"{self.zero_point.dtype.kind}2")
        return Encoding(
            self.scale / np.float32(256), np.asarray(self.zero_point.astype(wide) * 256), self.axis
        )

    def quantize(self, real: np.ndarray) -> np.ndarray:
        """Round half to even, then saturate, as QuantizeLinear does."""
        scale, zero_point = self.broadcast(real.ndim)
        with np.errstate(over="ignore"):
            levels = np.rint(real / scale).astype(np.float64) + zero_point
        return np.asarray(np.clip(levels, *self.limits)).astype(self.zero_point.dtype)

    def dequantize(self, integers: np.ndarray) -> np.ndarray:
        scale, zero_point = self.broadcast(integers.ndim)
        return np.asarray(np.subtract(integers, zero_point, dtype=np.float32) * scale)

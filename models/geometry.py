"""Transforms as 4x4 matrices that act on columns (x, y, z, 1)."""

import torch
from torch import Tensor


def invert_affine(matrix: Tensor) -> Tensor:
    """The inverse of [..., 4, 4] matrices whose last row is (0, 0, 0, 1). ONNX has no general inverse."""
    a, b, c, shift = matrix[..., :3, :].unbind(-1)
    adjugate = torch.stack((_cross(b, c), _cross(c, a), _cross(a, b)), -2)
    linear = adjugate / (adjugate[..., :1, :] @ a[..., None])
    return torch.cat((torch.cat((linear, -linear @ shift[..., None]), -1), matrix[..., 3:, :]), -2)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a.roll(-1, -1) * b.roll(1, -1) - a.roll(1, -1) * b.roll(-1, -1)

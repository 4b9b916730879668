"""PETR's position embeddings of image tokens. None depends on the pixels.

A padding mask is [B, cameras, h, w], true on padding; an embedding is [B * cameras, C, h, w].
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgeexport.models.geometry import invert_affine
from edgeexport.models.heads import logit
from edgeexport.models.position import sine_features


class Frustum(nn.Module):
    """The points at `bins` depths along each cell's ray, as logits of their place within `extent`."""

    def __init__(
        self, bins: int, extent: Sequence[float], increasing: bool = True, near: float = 1.0
    ) -> None:
        """`extent` is the lowest (x, y, z), then the highest, in metres. `increasing` bins grow wider."""
        super().__init__()
        index = torch.arange(bins, dtype=torch.float32)
        share = index * (index + 1) / (bins * (bins + 1)) if increasing else index / bins
        self.depths = nn.Buffer(near + (extent[3] - near) * share, persistent=False)
        self.extent = nn.Buffer(torch.tensor(extent).view(2, 3, 1), persistent=False)

    def forward(self, lidar2img: Tensor, image: Sequence[int], cells: Sequence[int]) -> Tensor:
        """`lidar2img` [B, cameras, 4, 4] to [B * cameras, bins * 3, h, w], sizes being (rows, columns)."""
        v, u = (
            torch.arange(n, device=lidar2img.device) * size / n for size, n in zip(image, cells, strict=True)
        )
        d, v, u = torch.meshgrid(self.depths, v, u, indexing="ij")  # each cell's top-left corner
        pixels = torch.stack((u * d, v * d, d, torch.ones_like(d)), 1).flatten(2)  # [bins, 4, h * w]
        img2lidar = invert_affine(lidar2img.double()).to(lidar2img.dtype).flatten(0, 1)
        low, high = self.extent
        points = (img2lidar[:, None, :3] @ pixels - low) / (high - low)
        return logit(points).reshape(len(points), -1, *cells)


class SinePosition3D(nn.Module):
    """Camera, row and column, each counted over the unpadded cells: all sines, then all cosines."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def forward(self, padding: Tensor) -> Tensor:
        parts = []
        for axis in (1, 2, 3):
            count = (~padding).float().cumsum(axis)
            phase = count / (count.narrow(axis, -1, 1) + 1e-6) * (2 * math.pi)
            waves = sine_features(phase.flatten(0, 1), self.features)
            parts += [waves[..., 0::2], waves[..., 1::2]]
        return torch.cat(parts, -1).permute(0, 3, 1, 2)


class LearnedPosition3D(nn.Module):
    """Embeddings of the column, the row and the camera, for up to `cells` of each."""

    def __init__(self, features: int, cells: int = 100) -> None:
        super().__init__()
        self.col_embed, self.row_embed, self.cam_embed = (nn.Embedding(cells, features) for _ in range(3))

    def forward(self, padding: Tensor) -> Tensor:
        batch, cameras, rows, columns = padding.shape
        x = self.col_embed(torch.arange(columns, device=padding.device))
        y = self.row_embed(torch.arange(rows, device=padding.device))[:, None]
        camera = self.cam_embed(torch.arange(cameras, device=padding.device))[:, None, None]
        return torch.cat(torch.broadcast_tensors(x, y, camera), -1).permute(0, 3, 1, 2).repeat(batch, 1, 1, 1)

"""Attention that samples a map at a few positions a query. Maps are [B, H, W, C], queries [B, Q, C].

Positions are (x, y), from 0 to 1 between the map's outer edges.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def weighted_samples(values: Tensor, positions: Tensor, weights: Tensor, nearest: bool = False) -> Tensor:
    """Each head samples its channels at `positions` [B, Q, heads, P, 2] and sums them by `weights`.

    Those are [B, Q, heads, P]. Samples are bilinear with zeros outside, or those of the nearest cell inside.
    """
    batch, _, heads, _ = weights.shape
    maps = values.permute(0, 3, 1, 2).unflatten(1, (heads, -1)).flatten(0, 1)
    grid = (2 * positions - 1).transpose(1, 2).flatten(0, 1)
    mode, padding = ("nearest", "border") if nearest else ("bilinear", "zeros")
    samples = functional.grid_sample(maps, grid, mode, padding, align_corners=False)
    sums = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return sums.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2)


def _cells(maps: Tensor) -> Tensor:
    return maps.new_tensor([maps.shape[2], maps.shape[1]])


class DeformableSampling(nn.Module):
    """Deformable attention (Zhu et al., 2021) on one level, before its output projection."""

    def __init__(self, width: int, heads: int, points: int) -> None:
        super().__init__()
        self.heads = heads
        self.sampling_offsets = nn.Linear(width, heads * points * 2)  # in cells
        self.attention_weights = nn.Linear(width, heads * points)
        self.value_proj = nn.Linear(width, width)

    def forward(self, query: Tensor, maps: Tensor, references: Tensor) -> Tensor:
        """The points of a head take turns among a query's `references` [B, Q, R, 2]."""
        offsets = self.sampling_offsets(query).unflatten(-1, (self.heads, -1, references.shape[2], 2))
        positions = references[:, :, None, None] + offsets / _cells(maps)
        weights = self.attention_weights(query).unflatten(-1, (self.heads, -1)).softmax(-1)
        return weighted_samples(self.value_proj(maps), positions.flatten(3, 4), weights)


class DeformableAttention(DeformableSampling):
    def __init__(self, width: int, heads: int, points: int) -> None:
        super().__init__(width, heads, points)
        self.output_proj = nn.Linear(width, width)

    def forward(self, query: Tensor, maps: Tensor, references: Tensor) -> Tensor:
        return self.output_proj(super().forward(query, maps, references))


class TemporalAttention(nn.Module):
    """BEVFormer's self-attention (Li et al., 2022): the mean of looks at the last BEV and at this one."""

    def __init__(self, width: int, heads: int, points: int) -> None:
        super().__init__()
        self.heads = heads
        self.sampling_offsets = nn.Linear(2 * width, heads * 2 * points * 2)
        self.attention_weights = nn.Linear(2 * width, heads * 2 * points)
        self.value_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, query: Tensor, bev: Tensor, references: Tensor, last: Tensor | None = None) -> Tensor:
        """Without a `last` BEV, this one stands in for it."""
        query = torch.cat(((bev if last is None else last).flatten(1, 2), query), -1)
        offsets = self.sampling_offsets(query).unflatten(-1, (self.heads, 2, -1, 2))
        weights = self.attention_weights(query).unflatten(-1, (self.heads, 2, -1)).softmax(-1)
        positions = references[:, :, None, None] + offsets / _cells(bev)
        present = self.value_proj(bev)
        past = present if last is None else self.value_proj(last)
        first, second = (
            weighted_samples(values, positions[:, :, :, copy], weights[:, :, :, copy])
            for copy, values in enumerate((past, present))
        )
        return self.output_proj((first + second) / 2)


class KernelSampling(nn.Module):
    """Geometry-guided kernel attention (GKT; Chen et al., 2022): each head reads the cells at a reference."""

    taps: Tensor

    def __init__(self, width: int, heads: int, window: tuple[int, int] = (5, 3)) -> None:
        super().__init__()
        self.heads = heads
        taps = torch.cartesian_prod(*(torch.arange(side) - side // 2 for side in window))
        self.register_buffer("taps", taps.float(), persistent=False)
        self.attention_weights = nn.Linear(width, heads * len(taps))
        self.value_proj = nn.Linear(width, width)

    def forward(self, query: Tensor, maps: Tensor, references: Tensor) -> Tensor:
        cells = (references[..., None, :] * _cells(maps) + self.taps).round()
        weights = self.attention_weights(query).unflatten(-1, (self.heads, -1)).softmax(-1)
        return weighted_samples(self.value_proj(maps), (cells + 0.5) / _cells(maps), weights, nearest=True)


class PlainSampling(nn.Module):
    """Inverse perspective mapping: the features at the references themselves, whatever the query."""

    def forward(self, query: Tensor, maps: Tensor, references: Tensor) -> Tensor:
        grid = 2 * references - 1
        samples = functional.grid_sample(maps.permute(0, 3, 1, 2), grid, align_corners=False)
        return samples.mean(-1).transpose(1, 2)

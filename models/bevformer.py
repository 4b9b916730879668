"""View transformers in which every BEV cell asks the cameras that see it: BEVFormer, GKT and IPM."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgeexport.models.attention import MLP
from edgeexport.models.bev import Grid, Views, conv_norm_relu
from edgeexport.models.deformable import (
    DeformableAttention,
    DeformableSampling,
    KernelSampling,
    PlainSampling,
    TemporalAttention,
)

PILLAR = (-1.5, -0.5, 0.5, 1.5)  # z of the points above a cell's centre, in metres
CAN_BUS = 18
CAN_BUS_MOTION = (0, 1, 2, 17)  # relative to the last BEV, so zero where none is kept


def project_pillars(views: Views, grid: Grid, heights: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Image positions [B, cameras, cells, heights, 2] and their visibility [B, cameras, cells, heights].

    In float64, so that every runtime puts a point at the edge of a view on the same side.
    """
    z = views.features.new_tensor(heights, dtype=torch.float64)
    ground = grid.metres(grid.centres(z))
    points = torch.cat((ground[:, None].expand(-1, len(z), 2), z[:, None].expand(len(ground), -1, 1)), -1)
    positions, visible = views.project(points.view(1, -1, 3))
    return positions.unflatten(2, (-1, len(z))), visible.unflatten(2, (-1, len(z)))


class CameraAttention(nn.Module):
    """The mean of `sampling` over the cameras that see a cell. Each camera works on its own cells only.

    How many those are depends on the rig, so export needs a stand-in from `swaps.py`.
    """

    def __init__(self, sampling: nn.Module) -> None:
        super().__init__()
        self.sampling = sampling

    def forward(self, bev: Tensor, features: Tensor, references: Tensor, seen: Tensor) -> Tensor:
        """`references` are [B, cameras, cells, R, 2], and `seen` is [B, cameras, cells]."""
        totals = []
        for queries, *cameras in zip(bev.flatten(1, 2), features, references, seen, strict=True):
            total = torch.zeros_like(queries)
            for maps, places, visible in zip(*cameras, strict=True):
                if len(cells := visible.nonzero()[:, 0]):
                    results = self.sampling(
                        queries.index_select(0, cells)[None], maps[None], places[None, cells]
                    )
                    total = total.index_add(0, cells, results[0])
            totals.append(total)
        return (torch.stack(totals) / seen.sum(1).clamp(min=1)[..., None]).view_as(bev)


class EncoderLayer(nn.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, kernel: bool, temporal: bool, pillar: int
    ) -> None:
        super().__init__()
        self.self_attn = (TemporalAttention if temporal else DeformableAttention)(width, heads, 4)
        sampling = KernelSampling(width, pillar) if kernel else DeformableSampling(width, heads, 2 * pillar)
        self.camera_attn, self.camera_proj = CameraAttention(sampling), nn.Linear(width, width)
        self.ffn = MLP(width, hidden, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def forward(
        self, bev: Tensor, position: Tensor, centres: Tensor, cameras: Sequence[Tensor], last: Tensor | None
    ) -> Tensor:
        history = () if last is None else (last,)
        near = self.self_attn((bev + position).flatten(1, 2), bev, centres, *history)
        bev = self.norms[0](bev + near.view_as(bev))
        bev = self.norms[1](bev + self.camera_proj(self.camera_attn(bev, *cameras)))
        return self.norms[2](bev + self.ffn(bev))


class QueryEncoder(nn.Module):
    """BEVFormer's encoder (Li et al., 2022); with `kernel`, its camera attention is GKT's.

    Without `temporal` its self-attention is plain deformable attention, and it can take no history.
    """

    motion: Tensor

    def __init__(
        self,
        grid: Grid,
        width: int,
        heads: int,
        hidden: int,
        *,
        layers: int,
        cameras: int,
        kernel: bool,
        temporal: bool,
        can_bus: bool,
        pillar: Sequence[float] = PILLAR,
    ) -> None:
        super().__init__()
        self.grid, self.pillar = grid, tuple(pillar)
        self.queries = nn.Embedding(grid.rows * grid.columns, width)
        self.rows, self.columns = (nn.Embedding(count, width // 2) for count in (grid.rows, grid.columns))
        self.cams_embeds = nn.Parameter(0.3 * torch.randn(cameras, width))
        self.level_embeds = nn.Parameter(0.3 * torch.randn(4, width))  # checkpoints have four; one is used
        self.can_bus = MLP(CAN_BUS, width // 2, width) if can_bus else None
        self.can_bus_norm = nn.LayerNorm(width) if can_bus else None
        self.register_buffer("motion", torch.isin(torch.arange(CAN_BUS), torch.tensor(CAN_BUS_MOTION)), False)
        self.layers = nn.ModuleList(
            EncoderLayer(width, heads, hidden, kernel, temporal, len(pillar)) for _ in range(layers)
        )

    def forward(self, views: Views, can_bus: Tensor | None = None, last: Tensor | None = None) -> Tensor:
        rows, columns = self.grid.rows, self.grid.columns
        bev = self.queries.weight.view(1, rows, columns, -1).expand(len(views.features), -1, -1, -1)
        if self.can_bus is not None and self.can_bus_norm is not None and can_bus is not None:
            bev = bev + self.can_bus_norm(self.can_bus(can_bus * ~self.motion).relu())[:, None, None]
        position = torch.cat(
            (self.columns.weight.expand(rows, -1, -1), self.rows.weight[:, None].expand(-1, columns, -1)), -1
        )
        features = views.features + (self.cams_embeds + self.level_embeds[0])[:, None, None]
        references, visible = project_pillars(views, self.grid, self.pillar)
        centres = self.grid.centres(bev)[None, :, None]
        for layer in self.layers:
            bev = layer(bev, position, centres, (features, references, visible.any(-1)), last)
        return bev


class GroundEncoder(nn.Module):
    """Inverse perspective mapping (IPM): each cell takes the image features at its point on the ground."""

    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__()
        self.grid = grid
        self.camera_attn = CameraAttention(PlainSampling())
        self.smooth = conv_norm_relu(width, width)

    def forward(self, views: Views) -> Tensor:
        batch, *_, width = views.features.shape
        references, visible = project_pillars(views, self.grid, (self.grid.ground,))
        blank = views.features.new_zeros(batch, self.grid.rows, self.grid.columns, width)
        bev = self.camera_attn(blank, views.features, references, visible[..., 0])
        return self.smooth(bev.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

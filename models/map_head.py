"""The decoders of the MapTR family: queries [B, Q, C] that become classes and the points of polylines."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from edgeexport.models.attention import MLP, Attention
from edgeexport.models.bev import Grid, Views
from edgeexport.models.deformable import DeformableAttention, DeformableSampling
from edgeexport.models.heads import class_branch, logit, regression_branch

Queries = Literal["points", "decoupled", "instances"]
Attend = Literal["bev", "images", "both"]

SAMPLES = 4  # of each head, around each reference point
Z_RANGE = (-5.0, 3.0)  # of 3D points, in metres


class Predictions(NamedTuple):
    """Those of every decoder layer, first to last."""

    logits: list[Tensor]  # [B, polylines, classes], before a sigmoid
    points: list[Tensor]  # [B, polylines, points, 2 or 3], from 0 to 1 over the grid and Z_RANGE


def in_metres(points: Tensor, grid: Grid) -> Tensor:
    x, y = grid.extent
    low, span = points.new_tensor([(-x / 2, -y / 2, Z_RANGE[0]), (x, y, Z_RANGE[1] - Z_RANGE[0])])
    return points * span[: points.shape[-1]] + low[: points.shape[-1]]


class SelfAttention(nn.Module):
    """Attention along one axis of queries [B, polylines, points, C], or without an `axis` among all."""

    def __init__(self, width: int, heads: int, axis: int | None) -> None:
        super().__init__()
        self.attn, self.axis = Attention(width, heads), axis

    def forward(self, placed: Tensor, x: Tensor) -> Tensor:
        if self.axis is None:
            return self.attn(placed.flatten(1, 2), placed.flatten(1, 2), x.flatten(1, 2)).view_as(x)
        placed, x = placed.transpose(self.axis, 2), x.transpose(self.axis, 2)
        mixed = self.attn(placed.flatten(0, 1), placed.flatten(0, 1), x.flatten(0, 1))
        return mixed.view_as(x).transpose(self.axis, 2)


class ImageAttention(nn.Module):
    """Deformable attention around the projected reference points, averaged over the cameras that see any."""

    def __init__(self, width: int, heads: int, points: int, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.sampling, self.output_proj = DeformableSampling(width, heads, points), nn.Linear(width, width)

    def forward(self, query: Tensor, views: Views, references: Tensor) -> Tensor:
        points = in_metres(references, self.grid).flatten(1, 2)
        if points.shape[-1] == 2:
            points = torch.cat((points, torch.full_like(points[..., :1], self.grid.ground)), -1)
        positions, visible = (x.unflatten(2, references.shape[1:3]) for x in views.project(points))
        queries = query[:, None].expand(-1, positions.shape[1], -1, -1)
        results = self.sampling(*(x.flatten(0, 1) for x in (queries, views.features, positions)))
        seen = visible.to(query.dtype).amax(-1, keepdim=True)
        return self.output_proj((results.view_as(queries) * seen).sum(1) / seen.sum(1).clamp(min=1))


class DecoderLayer(nn.Module):
    def __init__(
        self,
        grid: Grid,
        width: int,
        heads: int,
        hidden: int,
        decoupled: bool,
        attend: Attend,
        references: int,
    ) -> None:
        super().__init__()
        self.self_attns = nn.ModuleList(
            SelfAttention(width, heads, axis) for axis in ((1, 2) if decoupled else (None,))
        )
        samples = SAMPLES * references
        self.bev_attn = None if attend == "images" else DeformableAttention(width, heads, samples)
        self.image_attn = None if attend == "bev" else ImageAttention(width, heads, samples, grid)
        self.ffn = MLP(width, hidden, width)
        steps = len(self.self_attns) + (attend == "both") + 2
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(steps))

    def forward(
        self, x: Tensor, position: Tensor, references: Tensor, bev: Tensor | None, views: Views
    ) -> Tensor:
        """`x` is [B, polylines, queries of each, C], and `references` are [B, all queries, R, 2 or 3]."""
        norms = iter(self.norms)
        for attention in self.self_attns:
            x = next(norms)(x + attention(x + position, x))
        if self.bev_attn is not None:
            found = self.bev_attn((x + position).flatten(1, 2), bev, references[..., :2])
            x = next(norms)(x + found.view_as(x))
        if self.image_attn is not None:
            x = next(norms)(x + self.image_attn((x + position).flatten(1, 2), views, references).view_as(x))
        return next(norms)(x + self.ffn(x))


class MapHead(nn.Module):
    """With `queries` as "points" (MapTR) or "decoupled" (MapTRv2), every point has a query of its own.

    With "instances" (MapTROE) a polyline has one, which attends around all of its points at once. With
    `refine`, a layer predicts how the logits of the points change; without, the points themselves.
    """

    def __init__(
        self,
        grid: Grid,
        width: int,
        heads: int,
        hidden: int,
        *,
        layers: int,
        classes: int,
        polylines: int,
        extra_polylines: int,
        points: int,
        dimensions: int,
        queries: Queries,
        attend: Attend,
        refine: bool,
    ) -> None:
        super().__init__()
        self.polylines, self.dimensions, self.attend, self.refine = polylines, dimensions, attend, refine
        each = points if queries == "instances" else 1  # points of one query
        self.instance_embedding = nn.Embedding(polylines + extra_polylines, 2 * width)
        self.pts_embedding = None if queries == "instances" else nn.Embedding(points, 2 * width)
        self.reference_points = nn.Linear(width, each * dimensions)
        self.layers = nn.ModuleList(
            DecoderLayer(grid, width, heads, hidden, queries == "decoupled", attend, each)
            for _ in range(layers)
        )
        self.cls_branches = nn.ModuleList(class_branch(width, classes) for _ in range(layers))
        self.reg_branches = nn.ModuleList(regression_branch(width, each * dimensions) for _ in range(layers))

    def forward(self, bev: Tensor | None, views: Views, extra: bool = False) -> Predictions:
        """With `extra`, decode the one-to-many group of training, which never meets the other."""
        rows = self.instance_embedding.weight
        queries = (rows[self.polylines :] if extra else rows[: self.polylines])[:, None]
        if self.pts_embedding is not None:
            queries = queries + self.pts_embedding.weight
        position, x = queries.expand(len(views.features), -1, -1, -1).chunk(2, -1)
        points = self.reference_points(position).sigmoid()
        predictions = Predictions([], [])
        for layer, classify, regress in zip(self.layers, self.cls_branches, self.reg_branches, strict=True):
            x = layer(x, position, points.flatten(1, 2).unflatten(-1, (-1, self.dimensions)), bev, views)
            points = (regress(x) + logit(points) if self.refine else regress(x)).sigmoid()
            predictions.logits.append(classify(x.mean(2)))
            predictions.points.append(points.flatten(2).unflatten(-1, (-1, self.dimensions)))
            points = points.detach()
        return predictions

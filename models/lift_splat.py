"""Lift, splat (LSS; Philion and Fidler, 2020) with BEVDepth's camera-aware depth network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgeexport.models.attention import MLP
from edgeexport.models.bev import Grid, Views, conv_norm_relu
from edgeexport.models.geometry import invert_affine
from edgeexport.models.resnet import BasicBlock

DEPTHS = (1.0, 35.0, 0.5)  # start, stop and step, in metres
HEIGHT = 20.0  # metres; one layer of cells, centred on z = 0
DESCRIPTION = 22  # numbers that describe a camera


class Rig(NamedTuple):
    """Each is [B, cameras, 4, 4], but for `lidar2ego` [B, 4, 4], which is None in the ego frame."""

    camera2ego: Tensor
    intrinsics: Tensor  # of the full-size image
    augmentation: Tensor  # from its pixels to those of the network's input
    lidar2ego: Tensor | None

    def description(self) -> Tensor:
        """[B * cameras, 22]: focal lengths and centre, resize and crop, then the pose."""
        k, a, pose = (
            x.flatten(0, 1).flatten(1) for x in (self.intrinsics, self.augmentation, self.camera2ego)
        )
        return torch.cat((k[:, [0, 5, 2, 6]], a[:, [0, 1, 3, 4, 5, 7]], pose[:, :12]), 1)

    def lift(self, frustum: Tensor) -> Tensor:
        """Points [N, (u, v, depth)] in each camera to [B, cameras, N, 3] in the BEV's frame."""
        pixels = _transform(invert_affine(self.augmentation.to(frustum)), frustum)
        rays = torch.cat((pixels[..., :2] * pixels[..., 2:], pixels[..., 2:]), -1)
        from_image = invert_affine(self.intrinsics.to(frustum))[..., :3, :3]
        points = _transform(self.camera2ego.to(frustum), rays @ from_image.mT)
        if self.lidar2ego is None:
            return points
        return _transform(invert_affine(self.lidar2ego.to(frustum))[:, None], points)


def _transform(matrix: Tensor, points: Tensor) -> Tensor:
    return points @ matrix[..., :3, :3].mT + matrix[..., None, :3, 3]


class CameraGate(nn.Module):
    """Scales the channels of a camera's features by what its description says."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = MLP(DESCRIPTION, width, width)
        self.conv_reduce, self.conv_expand = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, description: Tensor) -> Tensor:
        return x * self.conv_expand(self.conv_reduce(self.mlp(description)[..., None, None]).relu()).sigmoid()


class DilatedPyramid(nn.Module):
    """Atrous spatial pyramid pooling (Chen et al., 2017)."""

    def __init__(self, width: int, branch: int) -> None:
        super().__init__()
        self.aspp1 = conv_norm_relu(width, branch, 1)
        self.aspp2, self.aspp3, self.aspp4 = (conv_norm_relu(width, branch, dilation=d) for d in (6, 12, 18))
        self.overall = conv_norm_relu(width, branch, 1)
        self.merge = conv_norm_relu(5 * branch, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in (self.aspp1, self.aspp2, self.aspp3, self.aspp4)]
        overall = self.overall(x.mean((2, 3), keepdim=True)).expand_as(branches[0])
        return self.merge(torch.cat((*branches, overall), 1))


class DepthNet(nn.Module):
    def __init__(self, width: int, bins: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(DESCRIPTION)
        self.reduce_conv = conv_norm_relu(width, width, bias=True)
        self.context_gate, self.depth_gate = CameraGate(width), CameraGate(width)
        self.context_conv = nn.Conv2d(width, width, 1)
        blocks = (BasicBlock(width, width, 1) for _ in range(3))
        self.depth_conv = nn.Sequential(
            *blocks, DilatedPyramid(width, width * 3 // 8), nn.Conv2d(width, bins, 1)
        )

    def forward(self, features: Tensor, description: Tensor) -> tuple[Tensor, Tensor]:
        """Depth probabilities [N, bins, h, w] and context [N, C, h, w]."""
        x, description = self.reduce_conv(features), self.bn(description)
        depth = self.depth_conv(self.depth_gate(x, description)).softmax(1)
        return depth, self.context_conv(self.context_gate(x, description))


class VoxelPooling(nn.Module):
    """Sums depth probability times context over the points of each cell.

    Which points those are depends on the rig, so export needs a stand-in from `swaps.py`.
    """

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns

    def forward(self, depth: Tensor, context: Tensor, cells: Tensor) -> Tensor:
        """`depth` [B, cameras, bins, pixels] and `context` [B, cameras, C, pixels] to [B, C, rows, columns].

        `cells` has the shape of `depth`. They are numbered row by row, and -1 is outside the grid.
        """
        inside, count = cells >= 0, self.rows * self.columns
        sample, camera, _, pixel = inside.nonzero().unbind(1)
        points = depth[inside][:, None] * context[sample, camera, :, pixel]
        sums = points.new_zeros(len(depth) * count, points.shape[1])
        sums = sums.index_add(0, sample * count + cells[inside], points)
        return sums.view(len(depth), self.rows, self.columns, -1).permute(0, 3, 1, 2)


class LiftSplat(nn.Module):
    """Pools on a grid twice as fine as the BEV's, which three convolutions then bring down."""

    def __init__(self, grid: Grid, width: int, depths: tuple[float, float, float] = DEPTHS) -> None:
        super().__init__()
        self.extent, self.depths = grid.extent, depths
        self.depth_net = DepthNet(width, len(torch.arange(*depths)))
        self.pooling = VoxelPooling(2 * grid.rows, 2 * grid.columns)
        self.counts = (2 * grid.columns, 2 * grid.rows, 1)
        layers = (conv_norm_relu(width, width, stride=stride) for stride in (1, 2, 1))
        self.downsample = nn.Sequential(*(part for layer in layers for part in layer))

    def forward(self, views: Views, rig: Rig) -> Tensor:
        batch, cameras = views.features.shape[:2]
        maps = self.depth_net(views.features.flatten(0, 1).permute(0, 3, 1, 2), rig.description())
        depth, context = (x.flatten(2).unflatten(0, (batch, cameras)) for x in maps)
        cells = self.cells(rig.lift(self.frustum(views))).view_as(depth)
        return self.downsample(self.pooling(depth, context, cells)).permute(0, 2, 3, 1)

    def frustum(self, views: Views) -> Tensor:
        """[bins * h * w, (u, v, depth)], in float64 so that every runtime puts a point in the same cell."""
        (width, height), (rows, columns) = views.size, views.features.shape[2:4]
        v, u = (
            torch.arange(n).double() * (side - 1) / max(n - 1, 1)
            for side, n in ((height, rows), (width, columns))
        )
        axes = torch.meshgrid(torch.arange(*self.depths).double(), v, u, indexing="ij")
        return torch.stack(axes[::-1], -1).view(-1, 3).to(views.features.device)

    def cells(self, points: Tensor) -> Tensor:
        """As checkpoints expect, indices are truncated, not floored: cell 0 also takes the one below it."""
        counts, sides = points.new_tensor(self.counts), points.new_tensor((*self.extent, HEIGHT))
        position = (points / sides + 0.5) * counts
        x, y, _ = position.long().unbind(-1)
        inside = ((position > -1) & (position < counts)).all(-1)
        return torch.where(inside, y * self.counts[0] + x, -1)

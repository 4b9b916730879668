"""The bird's-eye view (BEV): a map [B, rows, columns, C] whose rows run along y and whose columns along x."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.geometry import invert_affine

MIN_DEPTH = 1e-5  # metres


@dataclass(frozen=True)
class Grid:
    """Cells centred on the lidar frame (x right, y forward) or the ego frame (x forward, y left)."""

    rows: int
    columns: int
    extent: tuple[float, float]  # metres along x and y
    ground: float  # z of the road

    def centres(self, like: Tensor) -> Tensor:
        """[cells, (x, y)] from 0 to 1, row by row, in the type and on the device of `like`."""
        y, x = ((torch.arange(count).to(like) + 0.5) / count for count in (self.rows, self.columns))
        return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)

    def metres(self, positions: Tensor) -> Tensor:
        return (positions - 0.5) * positions.new_tensor(self.extent)


@dataclass(frozen=True)
class Views:
    """What the cameras see."""

    features: Tensor  # [B, cameras, h, w, C]
    size: tuple[int, int]  # (width, height) of the padded images
    to_image: Tensor | None  # [B, cameras, 4, 4], from the BEV's frame

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where `points` [B or 1, N, 3] fall [B, cameras, N, 2], from 0 to 1, and whether that is in view."""
        assert self.to_image is not None
        matrix = self.to_image.to(points.dtype)[:, :, :3].transpose(2, 3)
        rays = points[:, None] @ matrix[:, :, :3] + matrix[:, :, 3:]
        depth = rays[..., 2:]
        positions = rays[..., :2] / depth.clamp(min=MIN_DEPTH) / points.new_tensor(self.size)
        x, y = positions.unbind(-1)
        return positions.float(), (depth[..., 0] > MIN_DEPTH) & (x > 0) & (x < 1) & (y > 0) & (y < 1)


def align_history(last: Tensor, last_pose: Tensor, pose: Tensor, grid: Grid) -> Tensor:
    """The `last` BEV as seen from here. Poses [B, 4, 4] take the BEV's frame to the world, in float64."""
    # Before the first frame the BEV and its pose are both zeros; the transpose inverts that harmlessly.
    rotation = last_pose[:, :3, :3].transpose(1, 2)
    motion = rotation @ torch.cat((pose[:, :3, :2], pose[:, :3, 3:] - last_pose[:, :3, 3:]), -1)
    motion = motion[:, :2].transpose(1, 2).float()
    centres = grid.metres(grid.centres(last))
    before = centres @ motion[:, :2] + motion[:, 2:]
    sampling = (before / centres[-1]).unflatten(1, (grid.rows, grid.columns))
    return functional.grid_sample(last.permute(0, 3, 1, 2), sampling, align_corners=True).permute(0, 2, 3, 1)


def frame_pose(pose: Tensor, lidar2ego: Tensor | None) -> Tensor:
    """The lidar's `pose` in the world, or given `lidar2ego` the vehicle's."""
    return pose if lidar2ego is None else pose @ invert_affine(lidar2ego.to(pose.dtype))


def conv_norm_relu(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1, bias: bool = False
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=bias)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class SdMapFusion(nn.Module):
    """Adds road centre lines to the BEV. Its convolutions reach five cells, to absorb GPS error."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = (1, width // 4, width // 2, width)
        self.encoder = nn.Sequential(*(conv_norm_relu(widths[i], widths[i + 1]) for i in range(3)))
        self.fusion = nn.Sequential(conv_norm_relu(2 * width, width), conv_norm_relu(width, width))

    def forward(self, bev: Tensor, sd_map: Tensor) -> Tensor:
        both = torch.cat((bev.permute(0, 3, 1, 2), self.encoder(sd_map)), 1)
        return self.fusion(both).permute(0, 2, 3, 1)

"""The blocks of Sparse4D v3's decoder, under the parameter names of its authors' checkpoint.

An anchor is (x, y, z, log length, log width, log height, sin, cos, vx, vy, vz) in the lidar frame, in metres
and seconds. Features and embeddings are [B, instances, C].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.attention import MLP

ANCHOR_PARTS = (3, 3, 2, 3)  # centre, size, heading, velocity
# The centre of a box and of its six faces, in fractions of its size.
FIXED_POINTS = (
    (0, 0, 0),
    (0.45, 0, 0),
    (-0.45, 0, 0),
    (0, 0.45, 0),
    (0, -0.45, 0),
    (0, 0, 0.45),
    (0, 0, -0.45),
)


def _rounds(inputs: int, width: int, rounds: int, linears: int = 1) -> list[nn.Module]:
    """Each round is `linears` times a Linear with its ReLU, then a LayerNorm."""
    layers: list[nn.Module] = []
    for index, widths in enumerate(pairwise((inputs, *[width] * rounds * linears)), 1):
        layers += [nn.Linear(*widths), nn.ReLU()]
        if index % linears == 0:
            layers.append(nn.LayerNorm(width))
    return layers


class AnchorEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pos_fc, self.size_fc, self.yaw_fc, self.vel_fc = (
            nn.Sequential(*_rounds(inputs, width // share, 4))
            for inputs, share in zip(ANCHOR_PARTS, (2, 8, 8, 4), strict=True)
        )

    def forward(self, anchors: Tensor) -> Tensor:
        parts = zip(self.children(), anchors.split(ANCHOR_PARTS, -1), strict=True)
        return torch.cat([encoder(part) for encoder, part in parts], -1)


class KeyPoints(nn.Module):
    def __init__(self, width: int, learned: int) -> None:
        super().__init__()
        self.fix_scale = nn.Buffer(torch.tensor(FIXED_POINTS))
        self.learnable_fc = nn.Linear(width, 3 * learned)

    def forward(self, features: Tensor, anchors: Tensor) -> Tensor:
        """Points in each box, [B, instances, points, 3] in the lidar frame."""
        learned = self.learnable_fc(features).unflatten(-1, (-1, 3)).sigmoid() - 0.5
        shares = torch.cat((self.fix_scale.expand(*features.shape[:2], -1, -1), learned), -2)
        centre, size, heading, _ = anchors[:, :, None].split(ANCHOR_PARTS, -1)
        (x, y, z), (sin, cos) = (shares * size.exp()).unbind(-1), heading.unbind(-1)
        return torch.stack((cos * x - sin * y, sin * x + cos * y, z), -1) + centre


class Aggregation(nn.Module):
    """Deformable aggregation: a weighted sum of what every camera and level shows at the key points."""

    def __init__(self, width: int, groups: int, levels: int, learned_points: int) -> None:
        super().__init__()
        self.layout = (levels, len(FIXED_POINTS) + learned_points, groups)
        self.kps_generator = KeyPoints(width, learned_points)
        self.camera_encoder = nn.Sequential(*_rounds(12, width, 2))
        self.weights_fc = nn.Linear(width, levels * self.layout[1] * groups)
        self.output_proj = nn.Linear(width, width)

    def forward(
        self,
        features: Tensor,
        embedding: Tensor,
        anchors: Tensor,
        maps: Sequence[Tensor],
        lidar2img: Tensor,
        image_size: Tensor,
    ) -> Tensor:
        """`maps` are [B * cameras, C, h, w] and `image_size` is (W, H). The result is twice as wide as C."""
        levels, points, groups = self.layout
        batch, instances, _ = features.shape
        xy = project(self.kps_generator(features, anchors), lidar2img) / image_size
        # The authors' CUDA kernel, which their checkpoint was trained with, skips points outside the image.
        inside = ((xy > 0) & (xy < 1)).all(-1)  # [B, cameras, instances, points]

        cameras = self.camera_encoder(lidar2img[:, :, :3].flatten(2))
        logits = self.weights_fc((features + embedding)[:, :, None] + cameras[:, None])
        weights = logits.reshape(batch, instances, -1, groups).softmax(-2)  # over cameras, levels and points
        weights = weights.reshape(batch, instances, -1, levels, points, groups).permute(3, 0, 2, 5, 1, 4)
        weights = weights * inside[:, :, None]  # [levels, B, cameras, groups, instances, points]

        grid, terms = 2 * xy.flatten(0, 1) - 1, []
        for level, weight in zip(maps, weights, strict=True):
            samples = functional.grid_sample(level, grid, align_corners=False)
            samples = samples.reshape(*weight.shape[:3], -1, instances, points)
            terms.append((samples * weight[:, :, :, None]).sum(-1).sum(1))
        fused = sum(terms[1:], terms[0]).flatten(1, 2).transpose(1, 2)
        return torch.cat((self.output_proj(fused), features), -1)


def project(points: Tensor, lidar2img: Tensor) -> Tensor:
    """Points [B, instances, points, 3] to pixels [B, cameras, instances, points, 2]."""
    columns = functional.pad(points, (0, 1), value=1.0).flatten(1, 2)
    seen = (columns[:, None] @ lidar2img.transpose(-1, -2)).unflatten(2, points.shape[1:3])
    return seen[..., :2] / seen[..., 2:3].clamp(min=1e-5)


class FeedForward(nn.Module):
    """Halves the width. Its shortcut starts after the norm."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.pre_norm = nn.LayerNorm(2 * width)
        self.ffn, self.identity_fc = MLP(2 * width, hidden, width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pre_norm(x)
        return self.identity_fc(x) + self.ffn(x)


class Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class Refinement(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        size = sum(ANCHOR_PARTS)
        self.layers = nn.Sequential(*_rounds(width, width, 2, linears=2), nn.Linear(width, size), Scale(size))
        self.cls_layers = nn.Sequential(*_rounds(width, width, 2), nn.Linear(width, classes))
        self.quality_layers = nn.Sequential(*_rounds(width, width, 2), nn.Linear(width, 2))

    def forward(
        self, features: Tensor, embedding: Tensor, anchors: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """New anchors, class logits and quality logits. Motion is predicted over `step` [B] seconds."""
        placed = features + embedding
        shape, motion = self.layers(placed).split((8, 3), -1)
        anchors = anchors + torch.cat((shape, motion / step[:, None, None]), -1)
        return anchors, self.cls_layers(features), self.quality_layers(placed)

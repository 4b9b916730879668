"""Two tiny multi-camera models, written as carelessly for export as their full-size originals."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, IMAGE = 16, 2, (24, 32)


def frame(seed=0, turn=0.0):
    """Two cameras that look along +x and -x, and the noise that they see."""
    intrinsics = np.array([[20, 0, 16, 0], [0, 20, 12, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    poses = [
        [
            [np.sin(yaw), -np.cos(yaw), 0, 0],
            [0, 0, -1, 0.3],
            [np.cos(yaw), np.sin(yaw), 0, -0.2],
            [0, 0, 0, 1],
        ]
        for yaw in (0.1 + turn, 3.0 + turn)
    ]
    images = np.random.default_rng(seed).standard_normal((2, 3, *IMAGE), np.float32)
    matrices = (intrinsics @ np.array(poses)).astype(np.float32)
    return {"images": images, "lidar2img": matrices}


def logit(p):
    p = p.clamp(0, 1)
    return torch.log(p.clamp(min=1e-5) / (1 - p).clamp(min=1e-5))


class Frustum(nn.Module):
    """Like PETR: queries attend to features plus an embedding of each cell's ray; a top-k decodes them.

    It takes its matrices as if they led from the image to the world.
    """

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, WIDTH, 4, 4)
        self.embed = nn.Sequential(nn.Conv2d(12, 32, 1), nn.ReLU(), nn.Conv2d(32, WIDTH, 1))
        self.queries, self.anchors = nn.Parameter(torch.randn(10, WIDTH)), nn.Parameter(torch.rand(10, 3))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)
        self.classes, self.boxes = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 6)

    def forward(self, images, lidar2img):
        features = self.backbone(images)
        u, v, d = torch.meshgrid(torch.arange(8.0), torch.arange(6.0), torch.arange(1.0, 5.0), indexing="ij")
        points = torch.stack([u * d, v * d, d, torch.ones_like(d)], -1).view(1, 1, 8, 6, 4, 4, 1)
        points = (lidar2img.view(1, 2, 1, 1, 1, 4, 4) @ points).squeeze(-1)[..., :3] / 1000 + 0.5
        position = self.embed(logit(points.permute(0, 1, 4, 5, 3, 2).reshape(2, 12, 6, 8)))
        memory, position = (x.permute(0, 2, 3, 1).reshape(-1, WIDTH) for x in (features, position))
        queries = self.queries + self.attention(self.queries, memory + position, memory)[0]
        boxes = self.boxes(queries)
        boxes[:, :3] = (boxes[:, :3] + logit(self.anchors)).sigmoid()
        scores, best = self.classes(queries).sigmoid().flatten().topk(5)
        boxes = boxes[best // 4]
        return {"scores": scores, "boxes": torch.cat([boxes[:, :3] * 100 - 50, boxes[:, 3:].exp()], 1)}


class Pillars(nn.Module):
    """Like BEVFormer: each cell of a 6x6 grid samples the cameras around the projections of its pillar."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, WIDTH, 4, 4)
        self.cells = nn.Parameter(torch.randn(36, WIDTH))
        self.offsets, self.shares = nn.Linear(WIDTH, HEADS * 4 * 2), nn.Linear(WIDTH, HEADS * 4)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, images, lidar2img):
        features = self.backbone(images)
        x, y, z = torch.meshgrid(*[torch.linspace(-5, 5, 6)] * 2, torch.tensor([-1.0, 1]), indexing="ij")
        points = torch.stack([x, y, z, torch.ones_like(z)], -1).view(1, 1, 36, 2, 4, 1)
        projected = (lidar2img.view(1, 2, 1, 1, 4, 4) @ points).squeeze(-1)[0]
        uv = projected[..., :2] / projected[..., 2:3].clamp(min=1e-5)
        uv[..., 0] /= IMAGE[1]
        uv[..., 1] /= IMAGE[0]
        seen = ((projected[..., 2] > 1e-5) & ((uv > 0) & (uv < 1)).all(-1)).any(-1).float()

        query = (self.cells + features.mean((0, 2, 3))).expand(2, -1, -1)
        offsets = self.offsets(query).view(2, 36, HEADS, 1, 4, 2) / torch.tensor([8.0, 6])
        locations = uv[:, :, None, None, None] + offsets.view(2, 36, HEADS, 1, 2, 2, 2)
        grid = (2 * locations.view(2, 36, HEADS, 1, 4, 2) - 1)[:, :, :, 0].transpose(1, 2).flatten(0, 1)
        samples = F.grid_sample(features.view(2 * HEADS, -1, 6, 8), grid, align_corners=False)
        shares = self.shares(query).view(2, 36, HEADS, 4).softmax(-1).transpose(1, 2).reshape(-1, 1, 36, 4)
        by_camera = (samples * shares).sum(-1).view(2, WIDTH, 36).transpose(1, 2) * seen[..., None]
        return {"bev": self.output(by_camera.sum(0) / seen.sum(0).clamp(min=1)[:, None])}

"""Small untrained detectors, in the styles that people write them in."""

import numpy as np
import torch
from blocks import Pyramid
from torch import nn


class Yolo(nn.Module):
    """Decodes on a cached grid, and returns boxes and scores in one tensor beside the raw maps."""

    def __init__(self, classes=3):
        super().__init__()
        self.body = Pyramid(nn.SiLU)
        self.heads = nn.ModuleList(nn.Conv2d(16, 2 * (5 + classes), 1) for _ in range(2))
        self.register_buffer("anchors", torch.tensor([[[6.0, 9], [9, 6]], [[16, 24], [24, 16]]]))
        self.grids = [torch.empty(0)] * 2

    def forward(self, x, augment=False):
        maps, rows = self.body(x), []
        for level, head in enumerate(self.heads):
            batch, _, height, width = maps[level].shape
            maps[level] = head(maps[level]).view(batch, 2, -1, height, width).permute(0, 1, 3, 4, 2)
            if self.grids[level].shape[:2] != (height, width):
                ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
                self.grids[level] = torch.stack((xs, ys), 2).float()
            y = maps[level].sigmoid()
            y[..., :2] = (y[..., :2] * 2 - 0.5 + self.grids[level]) * (4 << level)
            y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors[level].view(1, 2, 1, 1, 2)
            rows.append(y.reshape(batch, -1, y.shape[-1]))
        return maps if self.training else (torch.cat(rows, 1), maps)


class Fcos(nn.Module):
    """One head for all levels, and a tuple of lists."""

    def __init__(self):
        super().__init__()
        self.body = Pyramid()
        self.tower = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU())
        self.classes, self.distances = nn.Conv2d(16, 3, 1), nn.Conv2d(16, 4, 1)

    def forward(self, images, targets=None):
        maps = [self.tower(x) for x in self.body(images)]
        return [self.classes(x) for x in maps], [self.distances(x).exp() for x in maps]


class CenterNet(nn.Module):
    """Peaks of a heatmap, and the best of them with their sizes."""

    def __init__(self):
        super().__init__()
        self.body = Pyramid()
        self.hm, self.wh = nn.Conv2d(16, 3, 1), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        x = self.body(x)[0]
        heat, sizes = self.hm(x).sigmoid_().clamp(1e-4, 1 - 1e-4), self.wh(x).abs() + 4
        height, width = heat.shape[2:]
        peaks = heat * (nn.functional.max_pool2d(heat, 3, 1, 1) == heat).float()
        scores, best = peaks.flatten(1).topk(10)
        cells = best % (height * width)
        centres = torch.stack([cells % width, cells // width], 2).float()
        sizes = sizes.flatten(2).transpose(1, 2).gather(1, cells[..., None].expand(-1, -1, 2))
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 2) * 4
        return {"boxes": boxes, "scores": scores, "labels": best // (height * width)}


class Projecting(nn.Module):
    """As mmdet3d's models: the camera's matrix comes as a NumPy array, in a list of dicts."""

    def __init__(self):
        super().__init__()
        self.body, self.head = Pyramid(), nn.Linear(16, 7)
        self.points = nn.Parameter(torch.rand(12, 4))

    def matrices(self, img, img_metas):
        return img.new_tensor(np.asarray([meta["lidar2img"] for meta in img_metas]))

    def forward(self, img, img_metas):
        grid = (self.points @ self.matrices(img, img_metas).transpose(1, 2))[:, None, :, :2].tanh()
        found = nn.functional.grid_sample(self.body(img)[1], grid, align_corners=False)
        return self.head(found[:, :, 0].transpose(1, 2))

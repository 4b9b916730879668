"""A detector's auxiliary head on image features: which class a cell shows, how far, and where its centre is.

It teaches the backbone from the first step, long before the decoder has learnt where to look.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from edgeexport.models.training.data import Batch
from edgeexport.models.training.matching import focal_loss, mean
from edgeexport.models.training.objective import PRIOR_LOGIT

CORE = 0.3  # of a box's size, on each side of its centre: the cells there stand for it
NEAREST = 1.0  # metres in front of a camera
USUAL_DEPTH, DEPTH_UNIT = 16.0, 8.0  # metres


class Cells(NamedTuple):
    """Each [B, cameras, h, w, ...]."""

    objects: Tensor  # which of its sample's boxes a cell shows, or -1
    geometry: Tensor  # the way to that box's centre in cells (u, v), and its depth in DEPTH_UNIT


def cell_labels(boxes: Tensor, lidar2img: Tensor, image: Sequence[int], cells: Sequence[int]) -> Cells:
    """`boxes` are [B, N, 9], padded with NaN. Where several meet in a cell, the nearest has it."""
    stride = image[1] / cells[1]
    u, v, depth, _ = (functional.pad(boxes[:, None, :, :3], (0, 1), value=1.0) @ lidar2img.mT).unbind(-1)
    focal = torch.linalg.cross(lidar2img[..., 0, :3], lidar2img[..., 2, :3]).norm(dim=-1, keepdim=True)
    scale = CORE * focal / depth / stride  # [B, cameras, N]
    across = (scale * boxes[:, None, :, 3:5].mean(-1)).clamp(min=0.7)[:, :, None, None]
    upwards = (scale * boxes[:, None, :, 5]).clamp(min=0.7)[:, :, None, None]
    du = (u / depth / stride)[:, :, None, None] - (torch.arange(cells[1]) + 0.5)[:, None]
    dv = (v / depth / stride)[:, :, None, None] - (torch.arange(cells[0]) + 0.5)[:, None, None]
    depth = depth[:, :, None, None]
    covers = ((du.abs() < across) & (depth > NEAREST)) & (dv.abs() < upwards)
    nearest, index = torch.where(covers, depth, torch.inf).min(-1, keepdim=True)
    offsets = (x.expand_as(covers).gather(-1, index) for x in (du, dv))
    geometry = torch.cat((*offsets, (nearest - USUAL_DEPTH) / DEPTH_UNIT), -1)
    return Cells(torch.where(nearest.isfinite(), index, -1)[..., 0], geometry)


def padded(rows: Sequence[Tensor], value: float) -> Tensor:
    """[B, longest, ...], with at least one row."""
    spare = rows[0].new_zeros(1, *rows[0].shape[1:])
    return pad_sequence([*rows, spare], batch_first=True, padding_value=value)[:-1]


class ImageHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classify, self.locate = nn.Linear(width, classes), nn.Linear(width, 3)
        nn.init.constant_(self.classify.bias, PRIOR_LOGIT)

    def forward(self, features: Tensor, batch: Batch) -> tuple[dict[str, Tensor], Cells]:
        """The losses of `features` [B * cameras, C, h, w]."""
        boxes = padded([x.boxes for x in batch.examples], torch.nan)
        size = batch.inputs["images"].shape[-2:]
        cells = cell_labels(boxes, batch.inputs["lidar2img"], size, features.shape[-2:])
        features, shown = features.permute(0, 2, 3, 1).unflatten(0, (len(boxes), -1)), cells.objects >= 0
        classes = padded([x.box_classes for x in batch.examples], -1)
        classes = classes.gather(1, cells.objects.clamp(min=0).flatten(1)).view_as(shown)
        logits = self.classify(features)
        positive = shown[..., None] & (classes[..., None] == torch.arange(logits.shape[-1]))
        errors = (self.locate(features[shown]) - cells.geometry[shown]).abs()
        losses = {
            "image class": 4 * focal_loss(logits, positive),
            "image centre": mean(errors[:, :2].sum(1)),
            "image depth": 6 * mean(errors[:, 2]),
        }
        return losses, cells

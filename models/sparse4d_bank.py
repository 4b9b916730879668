"""Sparse4D's instance bank: what it remembers from frame to frame, as explicit tensors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgeexport.models.heads import rows
from edgeexport.models.sparse4d_blocks import ANCHOR_PARTS

DEFAULT_STEP = 0.5  # seconds between frames, where that is not known
LONGEST_GAP = 2.0  # seconds, after which the remembered instances are not taken over
DECAY = 0.6  # of a remembered confidence, each frame


class Memory(NamedTuple):
    """The most confident instances of the last frame, best first. Zeros stand for no memory yet."""

    features: Tensor  # [B, kept, C]
    anchors: Tensor  # [B, kept, 11], in the lidar frame of that time
    confidence: Tensor  # [B, kept]
    ids: Tensor  # [B, kept] int64
    issued: Tensor  # [B] int64: how many ids have been given out
    pose: Tensor  # [B, 4, 4] float64, lidar to world
    timestamp: Tensor  # [B] float64 seconds


class Recall(NamedTuple):
    """The memory as the present frame sees it."""

    anchors: Tensor  # moved to the present time and pose
    started: Tensor  # [B] bool: there is a memory
    valid: Tensor  # [B] bool: and it is recent
    step: Tensor  # [B] seconds


class InstanceBank(nn.Module):
    def __init__(self, instances: int, kept: int, width: int, reach: float) -> None:
        """The authors start from clustered labels; these anchors lie evenly within `reach` metres."""
        super().__init__()
        self.kept = kept
        car = torch.tensor([0, 0, -1, 1.4, 0.6, 0.5, 0, 1, 0, 0, 0]).repeat(instances, 1)
        car[:, :2].uniform_(-reach, reach)
        self.anchor = nn.Parameter(car)
        self.instance_feature = nn.Parameter(torch.zeros(instances, width))

    def empty(self, pose: Tensor, timestamp: Tensor) -> Memory:
        """The memory before the first frame, which has this pose and time."""
        features, anchors = (
            x.new_zeros(len(pose), self.kept, x.shape[1]) for x in (self.instance_feature, self.anchor)
        )
        confidence = features.new_zeros(len(pose), self.kept)
        return Memory(
            features, anchors, confidence, confidence.long(), confidence[:, 0].long(), pose, timestamp
        )

    def recall(self, memory: Memory, pose: Tensor, timestamp: Tensor) -> Recall:
        # In float32 a time of 1.5e9 s has steps of 128 s, so differences are taken first.
        elapsed = timestamp - memory.timestamp
        to_present = pose[:, :3, :3].transpose(1, 2)
        rotation = to_present @ memory.pose[:, :3, :3]
        shift = to_present @ (memory.pose[:, :3, 3:] - pose[:, :3, 3:])
        started = memory.issued > 0
        valid = started & (elapsed.abs() <= LONGEST_GAP)
        step = torch.where(valid & (elapsed != 0), elapsed, DEFAULT_STEP)

        turn, shift, elapsed = (
            x.to(memory.anchors.dtype) for x in (rotation.mT, shift.mT, elapsed[:, None, None])
        )
        centre, size, heading, velocity = memory.anchors.split(ANCHOR_PARTS, -1)
        # This leaves (cos, sin) where (sin, cos) belongs. The authors' checkpoint was trained that way.
        heading = heading.flip(-1) @ turn[:, :2, :2]
        anchors = torch.cat(
            ((centre + velocity * elapsed) @ turn + shift, size, heading, velocity @ turn), -1
        )
        return Recall(anchors, started, valid, step.to(anchors.dtype))

    def merge(
        self, features: Tensor, anchors: Tensor, logits: Tensor, memory: Memory, recall: Recall
    ) -> tuple[Tensor, Tensor]:
        """With a valid memory: its instances, followed by the best of the new ones."""
        best = logits.amax(-1).topk(len(self.anchor) - self.kept).indices
        valid = recall.valid[:, None, None]
        return (
            torch.where(valid, torch.cat((memory.features, rows(features, best)), 1), features),
            torch.where(valid, torch.cat((recall.anchors, rows(anchors, best)), 1), anchors),
        )

    def identify(self, memory: Memory, recall: Recall) -> tuple[Tensor, Tensor]:
        """The id of every slot, and the new count. Only remembered instances keep theirs."""
        inherited = recall.valid[:, None] * self.kept
        slots = torch.arange(len(self.anchor), device=inherited.device)
        new = memory.issued[:, None] + slots - inherited
        ids = torch.where(slots < inherited, torch.cat((memory.ids, new[:, self.kept :]), 1), new)
        return ids, new[:, -1] + 1

    def confidence(self, logits: Tensor, memory: Memory) -> Tensor:
        """Of every slot. A remembered confidence fades, also one that a gap has made stale."""
        remembered, new = logits.amax(-1).sigmoid().tensor_split([self.kept], 1)
        return torch.cat((torch.maximum(DECAY * memory.confidence, remembered), new), 1)

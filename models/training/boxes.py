"""Hungarian matching and losses for 3D boxes, as DETR3D and its successors train them.

A code is (x, y, z, log length, log width, log height, sin, cos, vx, vy), in metres and seconds.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from edgeexport.models.training.matching import Pairs, assign, class_costs, class_loss, mean

CODE_WEIGHTS = torch.tensor([0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.2, 0.2, 0.05, 0.05])
DISTANCE_COST = 0.5  # of a metre between centres


def encode(boxes: Tensor) -> Tensor:
    """Boxes [N, 9] to codes [N, 10]."""
    centre, size, heading, velocity = boxes.split((3, 3, 1, 2), -1)
    return torch.cat((centre, size.log(), heading.sin(), heading.cos(), velocity), -1)


def box_losses(
    logits: Tensor, codes: Tensor, classes: Sequence[Tensor], labels: Sequence[Tensor], copies: int = 1
) -> tuple[dict[str, Tensor], Pairs]:
    """`logits` [B, Q, classes] and `codes` [B, Q, 10] against each sample's labels, as codes [N, 10]."""
    costs = [
        cost[:, each] + DISTANCE_COST * torch.cdist(found[:, :2], wanted[:, :2], p=1)
        for cost, found, each, wanted in zip(
            class_costs(logits), codes.detach(), classes, labels, strict=True
        )
    ]
    pairs = assign(costs, copies)
    errors = codes[pairs.samples, pairs.queries] - torch.cat(list(labels))[pairs.labels]
    losses = {
        "class": class_loss(logits, pairs, torch.cat(list(classes))),
        "box": mean(errors.abs() @ CODE_WEIGHTS),
    }
    return losses, pairs


def typical_centres(boxes: Tensor, count: int) -> Tensor:
    """[count, 3]: the k-means of the centres of `boxes` [N, 9], seeded from torch's generator."""
    seed = np.random.default_rng(int(torch.randint(2**31, ())))
    chosen = boxes[torch.randperm(len(boxes))[: 100 * count], :3]
    return torch.from_numpy(kmeans2(chosen.numpy(), count, minit="++", seed=seed)[0])

"""MapTR's hierarchical matching and its losses (Liao et al., 2023). Points run from 0 to 1 over the map."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from edgeexport.data.frame import MAP_CLASSES
from edgeexport.models.training.matching import assign, class_costs, class_loss, mean

CENTERLINE = MAP_CLASSES.index("centerline")
# The paper's weights of 5 and 0.005 on sums over 20 points, here on means so that they suit any number.
POINT_WEIGHT, DIRECTION_WEIGHT = 100.0, 0.1


def equivalent_orders(lines: Tensor, classes: Tensor) -> Tensor:
    """Every order of points that draws the same element: [N, P, D] to [N, 2 (P - 1), P, D], with repeats.

    A line has two directions, and a centerline only its own. A polygon ends where it began, at any point.
    """
    points = lines.shape[1]
    steps, starts = torch.arange(points), torch.arange(points - 1)[:, None]
    closed = torch.isclose(lines[:, 0], lines[:, -1]).all(-1) & (classes != CENTERLINE)
    forwards = torch.where(closed[:, None, None], (starts + steps) % (points - 1), steps)
    backwards = torch.where((classes == CENTERLINE)[:, None, None], forwards, forwards.flip(-1))
    return lines[torch.arange(len(lines))[:, None, None], torch.cat((forwards, backwards), 1)]


def polyline_losses(
    logits: Tensor,
    points: Tensor,
    classes: Sequence[Tensor],
    orders: Sequence[Tensor],
    extent: Tensor,
    copies: int = 1,
) -> dict[str, Tensor]:
    """`logits` [B, Q, classes] and `points` [B, Q, P, D] against each sample's `equivalent_orders`.

    Elements are matched at the cost of their best order, and then compared in it. `extent` is in metres.
    """
    costs, count = [], points.shape[2]
    for cost, found, labels, ways in zip(class_costs(logits), points.detach(), classes, orders, strict=True):
        distances = torch.cdist(found.flatten(1), ways.flatten(0, 1).flatten(1), p=1) / count
        costs.append(cost[:, labels] + POINT_WEIGHT * distances.view(len(found), *ways.shape[:2]).amin(-1))
    pairs = assign(costs, copies)
    found, ways = points[pairs.samples, pairs.queries], torch.cat(list(orders))[pairs.labels]
    best = (found.detach()[:, None] - ways).abs().sum((2, 3)).argmin(1)
    wanted = ways[torch.arange(len(ways)), best]
    cosines = functional.cosine_similarity(found.diff(dim=1) * extent, wanted.diff(dim=1) * extent, -1, 1e-2)
    return {
        "class": class_loss(logits, pairs, torch.cat(list(classes))),
        "points": POINT_WEIGHT * mean((found - wanted).abs().sum(-1).mean(-1)),
        "direction": DIRECTION_WEIGHT * mean((1 - cosines).mean(-1)),
    }

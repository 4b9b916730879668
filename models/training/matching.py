"""One-to-one assignment of queries to labels (Carion et al., 2020), and the focal loss (Lin et al., 2017)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

ALPHA = 0.25  # the weight of a positive; a negative has the rest
CLASS_WEIGHT = 2.0  # against the geometry, in costs and in losses


class Pairs(NamedTuple):
    """The matches of a batch, each [matches]."""

    samples: Tensor
    queries: Tensor
    labels: Tensor  # counted through the whole batch


def assign(costs: Sequence[Tensor], copies: int = 1) -> Pairs:
    """The cheapest pairs under each sample's costs [queries, labels]. A label takes `copies` queries."""
    found, first = [], 0
    for sample, cost in enumerate(costs):
        queries, columns = map(torch.from_numpy, linear_sum_assignment(cost.repeat(1, copies)))
        found.append((torch.full_like(queries, sample), queries, first + columns % max(cost.shape[1], 1)))
        first += cost.shape[1]
    return Pairs(*map(torch.cat, zip(*found, strict=True)))


def _focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """What each logit costs as a positive, and as a negative."""
    p = logits.sigmoid()
    positive = ALPHA * (1 - p) ** 2 * functional.softplus(-logits)
    return positive, (1 - ALPHA) * p**2 * functional.softplus(logits)


def class_costs(logits: Tensor) -> Tensor:
    """How much the focal loss rises if a query becomes a positive of a class."""
    positive, negative = _focal_terms(logits.detach())
    return CLASS_WEIGHT * (positive - negative)


def focal_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """For each positive. `positive` is a mask of the shape of `logits`."""
    return torch.where(positive, *_focal_terms(logits)).sum() / positive.sum().clamp(min=1)


def class_loss(logits: Tensor, pairs: Pairs, classes: Tensor) -> Tensor:
    """`logits` are [B, queries, classes], and `classes` those of all labels."""
    positive = torch.zeros_like(logits, dtype=torch.bool)
    positive[pairs.samples, pairs.queries, classes[pairs.labels]] = True
    return CLASS_WEIGHT * focal_loss(logits, positive)


def mean(rows: Tensor) -> Tensor:
    """Zero where there are no rows, as in a frame without labels."""
    return rows.sum() / max(len(rows), 1)

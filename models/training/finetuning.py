"""The training losses on a bundle's outputs, for a recipe's `finetune.loss`. They need labelled frames."""

import torch
from torch import Tensor
from torch.nn import functional

from edgeexport.data.frame import BOX_CLASSES, MAP_REACH
from edgeexport.data.sample import Sample
from edgeexport.models.training.boxes import box_losses, encode
from edgeexport.models.training.polylines import equivalent_orders, polyline_losses

ABSENT = -12.0  # the logit of the classes that a decoded row does not name
SMALLEST = 0.1  # metres; rounding can leave a size at zero, which has no logarithm


def map_loss(outputs: dict[str, Tensor], sample: Sample) -> Tensor:
    """Of `logits` [1, Q, classes] and `points` [1, Q, P, 2], in metres of the ego frame."""
    if sample.frame is None or sample.frame.elements is None:
        raise ValueError("The sample has no map labels.")
    logits, points, extent = outputs["logits"].cpu(), outputs["points"].cpu(), 2 * torch.tensor(MAP_REACH)
    classes, lines = map(torch.from_numpy, sample.frame.map_labels("ego", points.shape[2]))
    orders = equivalent_orders(lines[..., :2].float() / extent + 0.5, classes)
    losses = polyline_losses(logits, points / extent + 0.5, [classes], [orders], extent)
    return torch.stack(list(losses.values())).sum()


def box_loss(outputs: dict[str, Tensor], sample: Sample) -> Tensor:
    """Of decoded rows: `boxes` [N, 9] in the lidar frame, `scores` and `labels`."""
    if sample.frame is None or (objects := sample.frame.objects) is None:
        raise ValueError("The sample has no labelled boxes.")
    boxes, scores, labels = (outputs[name].cpu() for name in ("boxes", "scores", "labels"))
    named = functional.one_hot(labels, len(BOX_CLASSES)) > 0
    logits = torch.where(named, scores.logit(1e-3)[:, None], ABSENT)
    codes = encode(torch.cat((boxes[:, :3], boxes[:, 3:6].clamp(min=SMALLEST), boxes[:, 6:]), 1))
    wanted = encode(torch.from_numpy(objects.boxes).float())
    losses, _ = box_losses(logits[None], codes[None], [torch.from_numpy(objects.classes)], [wanted])
    return torch.stack(list(losses.values())).sum()

"""What the training loop needs to know about a model."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from edgeexport.models.training.data import Batch, Example

PRIOR_LOGIT = -4.0  # at first every class is improbable, as the focal loss wants it


class Objective(nn.Module):
    """A model with the heads that only its training has. Only `model` is saved, so they reach no export.

    Making one prepares the model's first weights, from the `examples` where that helps.
    """

    clip = 1  # frames that the model sees in order
    features: Tensor  # the neck's finest map [B * cameras, C, h, w] in the last pass

    def __init__(self, model: Any, examples: Sequence[Example]) -> None:
        super().__init__()
        self.model = model
        self.gentle: list[nn.Module] = []  # layers whose small changes move a prediction by metres
        model.img_neck.register_forward_hook(lambda _, __, maps: setattr(self, "features", maps[0].float()))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses by name, which are summed."""
        raise NotImplementedError


def total(losses: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The sum under each name."""
    sums: dict[str, Tensor] = {}
    for each in losses:
        sums |= {name: sums[name] + loss if name in sums else loss for name, loss in each.items()}
    return sums

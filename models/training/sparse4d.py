"""Training Sparse4D on clips, with its memory carried from frame to frame and no gradient through it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.sparse4d import Prediction, Sparse4D
from edgeexport.models.sparse4d_bank import Memory
from edgeexport.models.sparse4d_blocks import Refinement
from edgeexport.models.training.boxes import box_losses, encode, typical_centres
from edgeexport.models.training.data import Batch, Example
from edgeexport.models.training.image_head import ImageHead
from edgeexport.models.training.matching import mean
from edgeexport.models.training.objective import PRIOR_LOGIT, Objective, total

FIRST_COPIES = 3  # of each label for the first stage, which only proposes


class Sparse4DObjective(Objective):
    model: Sparse4D
    clip = 5

    def __init__(self, model: Sparse4D, examples: Sequence[Example]) -> None:
        super().__init__(model, examples)
        bank = model.instance_bank
        bank.anchor.data[:, :3] = typical_centres(torch.cat([x.boxes for x in examples]), len(bank.anchor))
        bank.anchor.data[:, 6:8] = torch.tensor([1.0, 0.0])  # along the road
        bank.anchor.requires_grad_(False)
        for module in model.modules():
            if isinstance(module, Refinement):
                bias = module.cls_layers[-1].get_parameter("bias")
                nn.init.constant_(bias, PRIOR_LOGIT)
                nn.init.zeros_(module.layers[-2].get_parameter("weight"))
        self.image_head = ImageHead(bank.instance_feature.shape[1], len(bias))
        self.memory: Memory | None = None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = (batch.inputs[name] for name in ("images", "lidar2img", "pose", "timestamp"))
        frame = self.model.predict(*inputs, memory=self.memory if batch.continues else None)
        self.memory = frame.memory
        classes, labels = [x.box_classes for x in batch.examples], [encode(x.boxes) for x in batch.examples]
        stages = (
            stage_losses(prediction, classes, labels, 1 if index else FIRST_COPIES)
            for index, prediction in enumerate(frame.predictions)
        )
        return total(stages) | self.image_head(self.features, batch)[0]


def stage_losses(
    prediction: Prediction, classes: Sequence[Tensor], labels: Sequence[Tensor], copies: int
) -> dict[str, Tensor]:
    """With those of quality: centreness is exp(-distance), and yawness whether a box faces the right way."""
    codes = prediction.anchors[..., :10]
    losses, pairs = box_losses(prediction.logits, codes, classes, labels, copies)
    found, wanted = codes.detach()[pairs.samples, pairs.queries], torch.cat(list(labels))[pairs.labels]
    centreness = (-(found - wanted)[:, :3].norm(dim=-1)).exp()
    yawness = ((found * wanted)[:, 6:8].sum(-1) > 0).float()
    logits, quality = prediction.quality[pairs.samples, pairs.queries], torch.stack((centreness, yawness), -1)
    entropy = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return losses | {"quality": mean(entropy.mean(-1))}

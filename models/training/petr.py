"""Training PETR, whose global attention takes long to find out where to look unless it is shown."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models import seeded
from edgeexport.models.attention import Attention
from edgeexport.models.petr import PETR
from edgeexport.models.training.boxes import box_losses, encode, typical_centres
from edgeexport.models.training.data import Batch, Example
from edgeexport.models.training.image_head import ImageHead, padded
from edgeexport.models.training.objective import PRIOR_LOGIT, Objective, total

FIRST_COPIES = 3  # of each label for the first layer
SHIFT, SPREAD = 1.5, 1.8  # metres: from a reference point to where a head looks, and how widely
BACKGROUND = -1.5  # the logit of looking at no object, which an object has at 1.7 SPREAD
GUIDE_WEIGHT = 10.0


def plain_codes(codes: Tensor) -> Tensor:
    """PETR's codes in the order of `boxes.encode`."""
    return codes[..., [0, 1, 4, 3, 2, 5, 7, 6, 8, 9]] * codes.new_tensor([1, 1, 1, 1, 1, 1, -1, -1, 1, 1])


def guide_loss(weights: Tensor, references: Tensor, centres: Tensor, objects: Tensor) -> Tensor:
    """The divergence of attention `weights` [B, heads, Q, keys] from looking at the objects near a query.

    Each head looks to another side of the query's reference [Q, 2], so that their shares tell where an object
    is. `centres` [B, N, 2] are in metres, and `objects` [B, keys] say which of them a key shows, or -1.
    """
    angles = torch.arange(weights.shape[1]) * (2 * math.pi / weights.shape[1])
    places = references + SHIFT * torch.stack((angles.cos(), angles.sin()), -1)[:, None]
    members = functional.one_hot(objects + 1, centres.shape[1] + 1).float()  # [B, keys, 1 + N]
    logits = (places[:, :, None] - centres[:, None, None]).square().sum(-1) / (-2 * SPREAD**2)
    logits = functional.pad(logits, (1, 0), value=BACKGROUND)
    wanted = torch.where(members.amax(1)[:, None, None] > 0, logits, -torch.inf).softmax(-1)
    shares = (weights.flatten(1, 2) @ members).view_as(wanted)
    return (wanted * ((wanted + 1e-6) / (shares + 1e-6)).log()).sum(-1).mean()


class PetrObjective(Objective):
    model: PETR

    def __init__(self, model: PETR, examples: Sequence[Example]) -> None:
        super().__init__(model, examples)
        points, (low, high) = model.reference_points.weight.requires_grad_(False), model.box_extent
        self.references = typical_centres(torch.cat([x.boxes for x in examples]), len(points))
        points.copy_((self.references - low) / (high - low))
        # Positions differ little in their raw features, so spread them before the first step.
        branches = model.query_embedding, model.position_encoder
        inputs = examples[0].inputs
        layers = {branch[index]: (0.0, 1.0) for branch in branches for index in (0, 2)}
        seeded.standardize(model, lambda: model(inputs["images"] / 255, inputs["lidar2img"]), layers)
        bias = model.cls_branch[-1].get_parameter("bias")
        nn.init.constant_(bias, PRIOR_LOGIT)
        self.gentle = [model.reg_branch[-1]]
        for parameter in model.reg_branch[-1].parameters():
            nn.init.zeros_(parameter)
        self.image_head = ImageHead(model.input_proj.in_channels, len(bias))
        self.weights: list[Tensor] = []
        for name, module in model.named_modules():
            if isinstance(module, Attention) and name.endswith("cross_attn"):
                module.softmax.register_forward_hook(lambda _, __, weights: self.weights.append(weights))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        self.weights.clear()
        predictions = self.model.predict(batch.inputs["images"], batch.inputs["lidar2img"])
        classes, labels = [x.box_classes for x in batch.examples], [encode(x.boxes) for x in batch.examples]
        losses = total(
            box_losses(logits, plain_codes(codes), classes, labels, 1 if index else FIRST_COPIES)[0]
            for index, (logits, codes) in enumerate(predictions)
        )
        image_losses, cells = self.image_head(self.features, batch)
        centres = padded([x.boxes[:, :2] for x in batch.examples], 0)
        guide = guide_loss(self.weights[0], self.references[:, :2], centres, cells.objects.flatten(1))
        return losses | image_losses | {"attention": GUIDE_WEIGHT * guide}

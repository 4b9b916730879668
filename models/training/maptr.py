"""Training the MapTR family in the ego frame, with MapTRv2's one-to-many group and segmentation heads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.deformable import DeformableSampling
from edgeexport.models.maptr import MapTR
from edgeexport.models.training.data import LINE_POINTS, Batch, Example
from edgeexport.models.training.objective import PRIOR_LOGIT, Objective, total
from edgeexport.models.training.polylines import equivalent_orders, polyline_losses

COPIES = 3  # of each label, for the one-to-many group
BEV_DETAIL, IMAGE_DETAIL = 3, 2  # pixels of a mask along the side of a feature cell
MASK_WEIGHT = 10.0
LINE_WEIGHT = 3.0  # of a pixel on a line against one beside it


def _mask_head(width: int, classes: int, detail: int) -> nn.Sequential:
    head = nn.Sequential(nn.Conv2d(width, classes * detail**2, 1), nn.PixelShuffle(detail))
    nn.init.constant_(head.get_parameter("0.bias"), PRIOR_LOGIT / 2)
    return head


def bev_masks(lines: Sequence[Tensor], classes: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Each sample's dense `lines` [N, P, 2], from 0 to 1, drawn into `shape` [B, classes, rows, columns]."""
    masks, size = torch.zeros(*shape), torch.tensor([shape[3], shape[2]])
    for mask, points, labels in zip(masks, lines, classes, strict=True):
        x, y = (points * size).long().clamp(min=0).minimum(size - 1).unbind(-1)
        mask[labels[:, None], y, x] = 1
    return masks


def ground_points(to_image: Tensor, image: Sequence[int], cells: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Where the centres of `cells` see the plane z = 0, [B, cameras, h, w, 2], and whether they do."""
    v, u = ((torch.arange(n) + 0.5) * size / n for size, n in zip(image, cells, strict=True))
    pixels = torch.stack((*torch.meshgrid(u, v, indexing="xy"), torch.ones(*cells)), -1)
    rays = pixels @ to_image[:, :, None, :3, [0, 1, 3]].inverse().mT  # (x, y, 1) over the depth
    return rays[..., :2] / rays[..., 2:].clamp(min=1e-6), rays[..., 2] > 0


class MapObjective(Objective):
    model: MapTR

    def __init__(self, model: MapTR, examples: Sequence[Example]) -> None:
        super().__init__(model, examples)
        head = model.head
        width, classes = head.cls_branches.get_parameter("0.6.weight").shape[::-1]
        self.bev_head = _mask_head(width, classes, BEV_DETAIL)
        self.image_head = _mask_head(width, classes, IMAGE_DETAIL)
        self.extent = torch.tensor(model.grid.extent)
        self.gentle = [branch.get_submodule("4") for branch in head.reg_branches]
        for branch in head.cls_branches:
            nn.init.constant_(branch.get_parameter("6.bias"), PRIOR_LOGIT)
        for module in model.modules():
            if isinstance(module, DeformableSampling):  # start with plain looks near the references
                nn.init.zeros_(module.sampling_offsets.weight)
                nn.init.normal_(module.sampling_offsets.bias, std=0.5)
                nn.init.zeros_(module.attention_weights.weight)
            elif isinstance(module, nn.Embedding) and module is not head.instance_embedding:
                nn.init.normal_(module.weight, std=0.1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        model, inputs = self.model, batch.inputs
        views = model.look(inputs)
        bev = model.encode(views, inputs)
        assert bev is not None
        if model.sd_map_fusion is not None:
            bev = model.sd_map_fusion(bev, inputs["sd_map"])
        classes = [x.line_classes for x in batch.examples]
        lines = [x.lines / self.extent + 0.5 for x in batch.examples]

        groups = [(model.head(bev, views), 1), (model.head(bev, views, extra=True), COPIES)]
        chosen = torch.linspace(0, LINE_POINTS - 1, groups[0][0].points[0].shape[2]).round().long()
        orders = equivalent_orders(torch.cat(lines)[:, chosen], torch.cat(classes))
        by_sample = orders.split([len(x) for x in classes])
        losses = total(
            polyline_losses(logits, points, classes, by_sample, self.extent, copies)
            for predictions, copies in groups
            for logits, points in zip(*predictions, strict=True)
        )
        return losses | self._mask_losses(bev, inputs, lines, classes)

    def _mask_losses(
        self, bev: Tensor, inputs: dict[str, Tensor], lines: list[Tensor], classes: list[Tensor]
    ) -> dict[str, Tensor]:
        from_above, in_images = self.bev_head(bev.permute(0, 3, 1, 2)), self.image_head(self.features)
        masks = bev_masks(lines, classes, from_above.shape)
        points, below = ground_points(inputs["ego2img"], inputs["images"].shape[-2:], in_images.shape[-2:])
        grid = 2 * points / self.extent
        seen = functional.grid_sample(masks, grid.flatten(1, 2), align_corners=False)
        seen = seen.unflatten(2, below.shape[1:3]).transpose(1, 2).flatten(0, 1)
        on_map = (below & (grid.abs().amax(-1) < 1)).flatten(0, 1)[:, None]
        entropy, weight = functional.binary_cross_entropy_with_logits, torch.tensor(LINE_WEIGHT)
        return {
            "bev mask": 3 * MASK_WEIGHT * entropy(from_above, masks, pos_weight=weight),
            "image mask": MASK_WEIGHT * entropy(in_images, seen, on_map.float(), pos_weight=weight),
        }

"""Weights for the MapTR family: the keys of the authors' checkpoints, and seeded weights in their absence."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from edgeexport.models import seeded
from edgeexport.models.bevformer import CAN_BUS
from edgeexport.models.geometry import invert_affine
from edgeexport.models.lift_splat import LiftSplat

if TYPE_CHECKING:
    from edgeexport.models.maptr import MapTR

IMAGE = (64, 96)  # height and width of the images that statistics are taken from
CLASS_LOGITS = (-2.0, 1.5)  # mean and deviation: about a fifth of them then score above 0.3


def authors_names(lss: bool, decoupled: bool) -> dict[str, str | None]:
    """Renames for `accept_names`. It drops what only training reads, and what an LSS model never reads."""
    unread = r"positional_encoding|can_bus_mlp|level_embeds|cams_embeds|encoder\.(dx|bx|nx)$"
    return {
        r"^pts_bbox_head\.(code_weights|loss_|seg_head|pv_seg_head)": None,
        **({rf"^pts_bbox_head\.(transformer\.)?({unread})": None} if lss else {}),
        r"^pts_bbox_head\.bev_embedding\.": "encoder.queries.",
        r"^pts_bbox_head\.positional_encoding\.row_embed\.": "encoder.rows.",
        r"^pts_bbox_head\.positional_encoding\.col_embed\.": "encoder.columns.",
        r"^pts_bbox_head\.transformer\.(cams_embeds|level_embeds|can_bus_mlp)": r"encoder.\1",
        r"^pts_bbox_head\.transformer\.encoder\.": "encoder.",
        r"^pts_bbox_head\.(transformer\.(decoder\.)?)?": "head.",
        r"can_bus_mlp\.0\.": "can_bus.layers.0.",
        r"can_bus_mlp\.2\.": "can_bus.layers.1.",
        r"can_bus_mlp\.norm\.": "can_bus_norm.",
        r"ffns\.0\.layers\.(\d)(\.0)?\.": r"ffn.layers.\1.",
        r"^(encoder\..*)attentions\.0\.": r"\1self_attn.",
        r"^(encoder\..*)attentions\.1\.output_proj\.": r"\1camera_proj.",
        r"^(encoder\..*)attentions\.1\.(deformable_)?attention\.": r"\1camera_attn.sampling.",
        rf"attentions\.{1 + decoupled}\.": "bev_attn.",
        r"attentions\.": "self_attns.",
        r"_mlp\.fc1\.": "_gate.mlp.layers.0.",
        r"_mlp\.fc2\.": "_gate.mlp.layers.1.",
        r"_se\.conv": "_gate.conv",
        r"(aspp\d)\.atrous_conv\.": r"\1.0.",
        r"(aspp\d)\.bn\.": r"\1.1.",
        r"global_avg_pool\.1\.": "overall.0.",
        r"global_avg_pool\.2\.": "overall.1.",
        r"depth_conv\.3\.conv1\.": "depth_conv.3.merge.0.",
        r"depth_conv\.3\.bn1\.": "depth_conv.3.merge.1.",
    }


def seed_maptr(model: "MapTR") -> "MapTR":
    """Give the model seeded weights, for images normalized to unit variance."""
    seeded.redraw(model)
    head = model.head
    layers: dict[nn.Module, tuple[float, float]] = {model.img_neck.fpn_convs[0][0]: (0.0, 1.0)}
    for name, module in model.named_modules():
        if name.endswith("value_proj"):
            layers[module] = (0.0, 1.0)
        elif name.endswith(("output_proj", "out_proj", "ffn.layers.1")):
            layers[module] = (0.0, 0.4)
    for classify, regress in zip(head.cls_branches, head.reg_branches, strict=True):
        layers |= {classify[-1]: CLASS_LOGITS, regress[-1]: (0.0, 0.05 if head.refine else 0.5)}
    batch = _example(model)
    if isinstance(model.encoder, LiftSplat):
        # A camera's description holds focal lengths in pixels; its other numbers are near 1.
        norm = model.encoder.depth_net.bn
        norm.running_var = torch.tensor([1000.0**2] * 4 + [1.0] * (norm.num_features - 4))
    seeded.standardize(model, lambda: model.predict(batch), layers)
    return model


def _example(model: "MapTR") -> dict[str, Tensor]:
    ring = seeded.camera_ring(model.cameras, *IMAGE)
    intrinsics = (
        ring[0] @ torch.tensor([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    ).expand_as(ring)
    cells = (model.grid.rows, model.grid.columns)
    frame = {
        "images": seeded.cloudy_images(model.cameras, *IMAGE),
        "lidar2img": ring,
        "ego2img": ring,
        "camera2ego": invert_affine(ring) @ intrinsics,
        "camera_intrinsics": intrinsics,
        "img_aug_matrix": torch.eye(4).expand_as(ring),
        "lidar2ego": torch.eye(4),
        "can_bus": torch.zeros(CAN_BUS),
        "sd_map": (torch.rand(1, *cells) < 0.1).float(),
        "pose": torch.eye(4).double(),
        "last_pose": torch.eye(4).double(),
        "last_bev": torch.randn(*cells, model.head.reference_points.in_features),
    }
    return {name: x[None] for name, x in frame.items()}

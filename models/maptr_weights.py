"""Weights for the MapTR family: the keys of the authors' checkpoints, and seeded weights in their absence."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from edgeexport.models import seeded
from edgeexport.models.bevformer import CAN_BUS, QueryEncoder
from edgeexport.models.geometry import invert_affine
from edgeexport.models.lift_splat import LiftSplat

if TYPE_CHECKING:
    from edgeexport.models.maptr import MapTR

BRANCH_GAIN = 0.3  # of what attention and feed-forward blocks add, and of where attention looks
FEATURES = (15, 25)  # cells of an image's features at full size
IMAGE = (160, 256)  # height and width of the images that statistics are taken from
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


@torch.no_grad()
def seed_maptr(model: "MapTR") -> "MapTR":
    """Give the model seeded weights, for images normalized to unit variance.

    A decoder moves its points by what it samples at them. On a BEV of white noise that loop is chaotic, as
    no trained one is, so the BEV's embeddings are smooth here and all but the last step are small.
    """
    seeded.redraw(model)
    head, encoder = model.head, model.encoder
    for name, module in model.named_modules():
        if name.endswith(
            ("output_proj", "out_proj", "ffn.layers.1", "sampling_offsets", "attention_weights")
        ):
            module.get_parameter("weight").mul_(BRANCH_GAIN)
    if isinstance(encoder, QueryEncoder):
        rows, columns = model.grid.rows, model.grid.columns
        for table, size in (
            (encoder.queries, (rows, columns)),
            (encoder.rows, (rows, 1)),
            (encoder.columns, (1, columns)),
        ):
            coarse = torch.randn(1, table.embedding_dim, 6, 6)
            table.weight.copy_(functional.interpolate(coarse, size, mode="bilinear")[0].flatten(1).T)
    elif isinstance(encoder, LiftSplat):
        # A camera's description holds focal lengths in pixels; its other numbers are near 1.
        norm = encoder.depth_net.bn
        norm.running_var = torch.tensor([1000.0**2] * 4 + [1.0] * (norm.num_features - 4))

    values = (module for name, module in model.named_modules() if name.endswith("value_proj"))
    layers = dict.fromkeys((*values, model.img_neck.get_submodule("fpn_convs.0.conv")), (0.0, 1.0))
    steps = [head.get_submodule(f"reg_branches.{index}.4") for index in range(len(head.layers))]
    layers |= dict.fromkeys(steps, (0.0, 0.03 if head.refine else 0.1))
    layers |= {head.get_submodule(f"cls_branches.{index}.6"): CLASS_LOGITS for index in range(len(steps))}
    if not head.refine:
        layers[steps[-1]] = (0.0, 0.5)
    # LSS sums its points, so its statistics need as many of them a cell as the full-size images give.
    cells = [max(2, round(side * max(model.grid.rows, model.grid.columns) / 200)) for side in FEATURES]
    with model.img_backbone.register_forward_hook(lambda *call: [functional.interpolate(call[2][-1], cells)]):
        seeded.standardize(model, lambda: model.predict(_example(model)), layers)
    if not head.refine:  # the small steps alone would leave all points in the middle
        for step in steps[:-1]:
            step.get_parameter("bias").add_(torch.randn_like(step.get_parameter("bias")))
    return model


def _example(model: "MapTR") -> dict[str, Tensor]:
    ring = seeded.camera_ring(model.cameras, *IMAGE)
    intrinsics = (
        ring[0] @ torch.tensor([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    ).expand_as(ring)
    cells = (model.grid.rows, model.grid.columns)
    frame = {
        "images": seeded.street_images(model.cameras, *IMAGE),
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

"""The MapTR family: polylines of the road from a ring of cameras.

MapTR (Liao et al., 2023), MapTRv2 (Liao et al., 2024), and Horizon's deployment versions of the latter.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor, nn

from edgeexport.models.bev import Grid, SdMapFusion, Views, align_history, frame_pose
from edgeexport.models.bevformer import PILLAR, GroundEncoder, QueryEncoder
from edgeexport.models.checkpoint import accept_names
from edgeexport.models.fpn import FPN
from edgeexport.models.henet import HENet
from edgeexport.models.lift_splat import LiftSplat, Rig
from edgeexport.models.map_head import Attend, MapHead, Predictions, Queries, in_metres
from edgeexport.models.maptr_weights import authors_names, seed_maptr
from edgeexport.models.resnet import BasicBlock, Bottleneck, ResNet

Stages = Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=4)]

ALONG, ACROSS = 60.0, 30.0  # the map's size in metres, along the driving direction and across it
LIDAR_HEIGHT = 1.84  # above the road, in nuScenes
BACKBONES = {  # depths and widths of the stages
    "resnet18": ((2, 2, 2, 2), (64, 128, 256, 512)),
    "resnet50": ((3, 4, 6, 3), (64, 128, 256, 512)),
    "henet": ((4, 3, 8, 6), (64, 128, 192, 384)),
}


class MapTR(nn.Module):
    """The defaults are MapTR-tiny's. docs/map-models.md describes each argument."""

    @validate_call
    def __init__(
        self,
        *,
        backbone: Literal["resnet18", "resnet50", "henet"] = "resnet50",
        backbone_depths: Stages | None = None,
        backbone_widths: Stages | None = None,
        neck_levels: PositiveInt = 1,
        cameras: PositiveInt = 6,
        width: PositiveInt = 256,
        heads: PositiveInt = 8,
        hidden: PositiveInt = 512,
        frame: Literal["lidar", "ego"] = "lidar",
        grid: tuple[PositiveInt, PositiveInt] = (200, 100),
        encoder: Literal["gkt", "bevformer", "lss", "ipm"] = "gkt",
        encoder_layers: PositiveInt = 1,
        pillar: Sequence[float] = PILLAR,
        temporal: bool = True,
        can_bus: bool = True,
        history: bool = False,
        sd_map: bool = False,
        queries: Queries = "points",
        attend: Attend = "bev",
        refine: bool = True,
        layers: PositiveInt = 6,
        polylines: PositiveInt = 50,
        extra_polylines: NonNegativeInt = 0,
        points: PositiveInt = 20,
        centerlines: bool = False,
        dimensions: Literal[2, 3] = 2,
    ) -> None:
        super().__init__()
        if width % heads or width % 4:
            raise ValueError(f"width must be a multiple of 4 and of heads ({heads}), found {width}.")
        if history and encoder not in ("gkt", "bevformer"):
            raise ValueError(f"history needs the encoder gkt or bevformer, found {encoder}.")
        if (history or sd_map) and attend == "images":
            raise ValueError("history and sd_map go into the BEV, so attend must be bev or both.")
        if sd_map and frame != "ego":
            raise ValueError("An SD map is in the ego frame, so frame must be ego.")
        self.frame, self.history, self.cameras = frame, history, cameras
        along, across = grid
        if frame == "ego":
            self.grid = Grid(across, along, (ALONG, ACROSS), ground=0.0)
        else:
            self.grid = Grid(along, across, (ACROSS, ALONG), ground=-LIDAR_HEIGHT)

        depths, widths = backbone_depths or BACKBONES[backbone][0], backbone_widths or BACKBONES[backbone][1]
        block = BasicBlock if backbone == "resnet18" else Bottleneck
        self.img_backbone = HENet(depths, widths) if backbone == "henet" else ResNet(block, depths, widths)
        self.img_neck = FPN(self.img_backbone.channels[-neck_levels:], width, levels=1)
        self.encoder: LiftSplat | GroundEncoder | QueryEncoder | None
        if attend == "images":
            self.encoder = None
        elif encoder == "lss":
            self.encoder = LiftSplat(self.grid, width)
        elif encoder == "ipm":
            self.encoder = GroundEncoder(self.grid, width)
        else:
            self.encoder = QueryEncoder(
                self.grid,
                width,
                heads,
                hidden,
                layers=encoder_layers,
                cameras=cameras,
                kernel=encoder == "gkt",
                temporal=temporal or history,
                can_bus=can_bus,
                pillar=pillar,
            )
        self.sd_map_fusion = SdMapFusion(width) if sd_map else None
        self.head = MapHead(
            self.grid,
            width,
            heads,
            hidden,
            layers=layers,
            classes=3 + centerlines,
            polylines=polylines,
            extra_polylines=extra_polylines,
            points=points,
            dimensions=dimensions,
            queries=queries,
            attend=attend,
            refine=refine,
        )
        accept_names(self, authors_names(encoder == "lss", queries == "decoupled"))

    def forward(
        self,
        images: Tensor,
        lidar2img: Tensor | None = None,
        ego2img: Tensor | None = None,
        can_bus: Tensor | None = None,
        camera2ego: Tensor | None = None,
        camera_intrinsics: Tensor | None = None,
        img_aug_matrix: Tensor | None = None,
        lidar2ego: Tensor | None = None,
        sd_map: Tensor | None = None,
        pose: Tensor | None = None,
        last_pose: Tensor | None = None,
        last_bev: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """One frame, `images` [cameras, 3, H, W], or a batch of them. Each variant reads the inputs it needs.

        Returns the last layer's `logits` [B, polylines, classes] and `points` [B, polylines, points, 2 or 3]
        in metres; the same decoded; and with history the `bev` [B, rows, columns, C] for `last_bev`.
        """
        given = {
            "images": images,
            "lidar2img": lidar2img,
            "ego2img": ego2img,
            "can_bus": can_bus,
            "camera2ego": camera2ego,
            "camera_intrinsics": camera_intrinsics,
            "img_aug_matrix": img_aug_matrix,
            "lidar2ego": lidar2ego,
            "sd_map": sd_map,
            "pose": pose,
            "last_pose": last_pose,
        }
        batch = {name: x if images.ndim == 5 else x[None] for name, x in given.items() if x is not None}
        predictions, bev = self.predict(batch if last_bev is None else batch | {"last_bev": last_bev})
        logits, points = predictions.logits[-1], in_metres(predictions.points[-1], self.grid)
        state = {"bev": bev} if self.history and bev is not None else {}
        return {"logits": logits, "points": points, **decode(logits, points), **state}

    def predict(self, batch: dict[str, Tensor]) -> tuple[Predictions, Tensor | None]:
        """Every layer's predictions, and the BEV before the SD map joins it. All inputs have a batch axis."""
        inputs = _Inputs(batch)
        views = self.look(inputs)
        bev = fused = self.encode(views, inputs)
        if self.sd_map_fusion is not None:
            fused = self.sd_map_fusion(bev, inputs["sd_map"])
        return self.head(fused, views), bev

    def look(self, inputs: dict[str, Tensor]) -> Views:
        images = inputs["images"]
        (features,) = self.img_neck(self.img_backbone(images.flatten(0, 1)))
        features = features.permute(0, 2, 3, 1).unflatten(0, images.shape[:2])
        projects = self.head.attend != "bev" or not isinstance(self.encoder, LiftSplat)
        return Views(
            features, (images.shape[-1], images.shape[-2]), inputs[f"{self.frame}2img"] if projects else None
        )

    def encode(self, views: Views, inputs: dict[str, Tensor]) -> Tensor | None:
        if isinstance(self.encoder, LiftSplat):
            cameras = inputs["camera2ego"], inputs["camera_intrinsics"], inputs["img_aug_matrix"]
            return self.encoder(views, Rig(*cameras, inputs["lidar2ego"] if self.frame == "lidar" else None))
        if not isinstance(self.encoder, QueryEncoder):
            return self.encoder and self.encoder(views)
        last = None
        if self.history:
            lidar2ego = inputs["lidar2ego"] if self.frame == "ego" else None
            poses = (frame_pose(inputs[name], lidar2ego) for name in ("last_pose", "pose"))
            last = align_history(inputs["last_bev"], *poses, grid=self.grid)
        return self.encoder(views, None if self.encoder.can_bus is None else inputs["can_bus"], last)


class _Inputs(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ValueError(f"With these arguments the model needs '{name}'. Add it to the recipe's `inputs`.")


def decode(logits: Tensor, points: Tensor) -> dict[str, Tensor]:
    """The best pairs of polyline and class, as many as there are polylines, best first."""
    batch, polylines, classes = logits.shape
    scores, index = logits.sigmoid().flatten(1).topk(polylines)
    rows = (index // classes)[..., None, None].expand(batch, -1, *points.shape[2:])
    return {"scores": scores, "labels": index % classes, "polylines": points.gather(1, rows)}


# The published variants, with seeded weights. Their `settings` are arguments of MapTR.
TINY_BEVFORMER: dict[str, Any] = {"encoder": "bevformer"}
V2: dict[str, Any] = {
    "encoder": "lss",
    "queries": "decoupled",
    "extra_polylines": 300,
    "temporal": False,
    "can_bus": False,
}
V2_BEVFORMER: dict[str, Any] = V2 | {"encoder": "bevformer", "grid": (100, 50)}
OE: dict[str, Any] = V2_BEVFORMER | {
    "backbone": "henet",
    "frame": "ego",
    "sd_map": True,
    "queries": "instances",
    "refine": False,
}


def maptr_tiny(**settings: Any) -> MapTR:
    return seed_maptr(MapTR(**settings))


def maptr_tiny_bevformer(**settings: Any) -> MapTR:
    return seed_maptr(MapTR(**TINY_BEVFORMER | settings))


def maptrv2_r50(**settings: Any) -> MapTR:
    return seed_maptr(MapTR(**V2 | settings))


def maptrv2_bevformer(**settings: Any) -> MapTR:
    return seed_maptr(MapTR(**V2_BEVFORMER | settings))


def maptroe(**settings: Any) -> MapTR:
    return seed_maptr(MapTR(**OE | settings))

"""The kinds of output that place an object. A new one is an entry in GEOMETRIES and in `OutputSpec`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

SIZE_FACTOR = 1.5  # by which a side of a 3D box may be off in a match


@dataclass(frozen=True)
class Geometry:
    trailing_axes: int  # how many axes of the output describe one object
    coordinates: Callable[[torch.Tensor], torch.Tensor]  # from the output to [..., D]; differentiable
    similarity: Callable[[np.ndarray, np.ndarray], np.ndarray]  # [N, D] and [M, D] to [N, M]
    thresholds: np.ndarray  # the similarities that count as a match; AP is the mean over them
    tolerance: Callable[[torch.Tensor], torch.Tensor]  # each coordinate's error that costs about 4 AP
    valid: Callable[[np.ndarray], np.ndarray]  # which of [N, D] are objects at all
    columns: range = range(4, 5)  # the lengths that the output's last axis may have


def _corners(boxes: torch.Tensor) -> torch.Tensor:
    centre, extent = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - extent / 2, centre + extent / 2], -1)


def _overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(min=0).prod(-1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - shared)


def _edge_tolerance(corners: torch.Tensor) -> torch.Tensor:
    """With 2.8% of the size over its four edges, two boxes in five miss the strictest threshold."""
    extent = (corners[..., 2:] - corners[..., :2]).abs()
    extent = extent.clamp(min=0.005 * float(corners.abs().max()) + 1e-12)
    return 0.028 * torch.cat([extent, extent], -1)


def _boxes(coordinates: Callable[[torch.Tensor], torch.Tensor]) -> Geometry:
    return Geometry(
        trailing_axes=1,
        coordinates=coordinates,
        similarity=_overlap,
        thresholds=np.linspace(0.5, 0.95, 10),
        tolerance=_edge_tolerance,
        valid=lambda corners: (corners[:, 2] > corners[:, 0]) & (corners[:, 3] > corners[:, 1]),
    )


def _nearness(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Minus the distance of the centres on the ground. Centres alone would pass boxes of any size."""
    distance = np.linalg.norm(a[:, None, :2] - b[:, :2], axis=-1)
    alike = (np.maximum(a[:, None, 3:6] / b[:, 3:6], b[:, 3:6] / a[:, None, 3:6]) < SIZE_FACTOR).all(-1)
    return np.where(alike, -distance, -np.inf)


def _solid_tolerance(boxes: torch.Tensor) -> torch.Tensor:
    """0.35 m on the ground makes one box in six miss the strictest threshold. The rest is in proportion."""
    tolerance = torch.ones_like(boxes)  # of the heading in radians, and of velocities in m/s
    tolerance[..., :3] = 0.35
    tolerance[..., 3:6] = 0.2 * boxes[..., 3:6].abs() + 1e-3
    return tolerance


# (x, y, z of the centre, length, width, height, heading, and any more), in metres; nuScenes' thresholds.
_SOLIDS = Geometry(
    trailing_axes=1,
    coordinates=lambda boxes: boxes,
    similarity=_nearness,
    thresholds=-np.array([0.5, 1.0, 2.0, 4.0]),
    tolerance=_solid_tolerance,
    valid=lambda boxes: (boxes[:, 3:6] > 0).all(-1),
    columns=range(7, 12),
)

GEOMETRIES = {
    "boxes_cxcywh": _boxes(_corners),
    "boxes_xyxy": _boxes(lambda boxes: boxes),
    "boxes_3d": _SOLIDS,
}

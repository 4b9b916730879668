"""A driving frame as a model's inputs, which are named after its fields."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image

from edgeexport.data import images, sd_map
from edgeexport.data.frame import Frame, widened
from edgeexport.errors import UserError, suggest
from edgeexport.graph import Arrays
from edgeexport.recipe import InputSpec

T = TypeVar("T")

IMAGES = "images"
PROJECTIONS = ("lidar2img", "ego2img")  # these alone depend on when each camera was exposed
SYNTHETIC_NOTE = "The data is the synthetic drive: figures on it say nothing about real roads."


def is_driving(inputs: Collection[str]) -> bool:
    return IMAGES in inputs and any(name in inputs for name in (*PROJECTIONS, "camera2ego"))


def examples(frame: Frame, wanted: Mapping[str, InputSpec], what: str) -> dict[str, np.ndarray | Image.Image]:
    """Values that show the inputs' shapes and types, before their preprocessing is known."""
    unchanged = np.tile(np.eye(4), (len(frame.cameras), 1, 1))
    fields = _fields(frame, unchanged, wanted, ())
    return _select({IMAGES: Image.new("RGB", (1, 1)), **fields}, wanted, what)


def frame_inputs(
    frame: Frame, wanted: Mapping[str, InputSpec], rig: Collection[str], what: str
) -> tuple[Arrays, Arrays]:
    """The inputs that the frame has, and its own value for each `rig` input that is fed from the mounting."""
    spec = wanted.get(IMAGES)
    if spec is None or spec.shape is None or spec.image is None:
        raise UserError(
            f"{what} is a driving frame, which needs a model with the input '{IMAGES}'; this one takes "
            f"{', '.join(wanted)}. Rename the input, or give a folder of pictures or arrays."
        )
    if spec.shape[:-3] not in ((len(frame.cameras),), (1, len(frame.cameras))):
        raise UserError(
            f"{what} has {len(frame.cameras)} cameras, but input '{IMAGES}' has shape {list(spec.shape)}. "
            f"Give it as [{len(frame.cameras)}, 3, height, width]."
        )
    pictures, changes = [], []
    for camera in frame.cameras:
        place = images.place(camera.size, spec.shape, spec.image)
        pictures.append(images.to_input(camera.read(place.size), place, spec))
        change = np.diag([*np.divide(place.size, camera.size), 1, 1])
        change[:2, 3] = place.corner
        changes.append(change)
    inputs = _select(
        {IMAGES: np.stack(pictures), **_fields(frame, np.stack(changes), wanted, rig)}, wanted, what
    )
    own = _projections(frame, np.stack(changes), ())
    return inputs, {x: own[x] for x in own if x in inputs and not np.allclose(own[x], inputs[x], atol=1e-6)}


def _projections(frame: Frame, changes: np.ndarray, rig: Collection[str]) -> Arrays:
    """`changes` scale and shift pixels. Ahead of the division by depth, the shift is a multiple of depth."""
    to_input = changes.copy()
    to_input[:, :2, 2], to_input[:, :2, 3] = changes[:, :2, 3], 0
    return {
        name: to_input @ frame.ego2img(steady=name in rig) @ frame.to_ego(name.removesuffix("2img"))
        for name in PROJECTIONS
    }


def _fields(
    frame: Frame, changes: np.ndarray, wanted: Mapping[str, InputSpec], rig: Collection[str]
) -> Arrays:
    fields = {
        **_projections(frame, changes, rig),
        "camera2ego": np.stack([camera.to_ego for camera in frame.cameras]),
        "camera_intrinsics": np.stack([widened(camera.intrinsics) for camera in frame.cameras]),
        "img_aug_matrix": changes,
        "lidar2ego": frame.lidar2ego,
        "pose": frame.ego_pose @ frame.lidar2ego,
        "timestamp": np.array(frame.timestamp),
    }
    if frame.can_bus is not None:
        fields["can_bus"] = frame.can_bus
    if frame.roads is not None and "sd_map" in wanted:
        shape: Sequence[int] = wanted["sd_map"].shape or sd_map.SIZE
        fields["sd_map"] = sd_map.rasterize(frame.roads, (shape[-2], shape[-1]))
    return fields


def _select(fields: Mapping[str, T], wanted: Mapping[str, InputSpec], what: str) -> dict[str, T]:
    for name, spec in wanted.items():
        if name not in fields and not spec.optional:
            raise UserError(
                f"{what} has nothing for the input '{name}': it offers {', '.join(fields)}. To feed zeros, "
                f"set inputs.{name}.optional=true.{suggest(name, fields)}"
            )
    return {name: fields[name] for name in wanted if name in fields}

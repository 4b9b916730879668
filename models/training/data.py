"""The synthetic drive, painted once and kept in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgeexport.calib_data.drive import Scene
from edgeexport.data.driving import IMAGES, frame_inputs
from edgeexport.data.frame import Frame
from edgeexport.recipe import ImageSpec, InputSpec

FIRST_SEED = 100  # of the drives for training; those for calibration and checking have lower ones
FRAMES = 10  # of a scene
LINE_POINTS = (
    221  # of a label: dense enough to draw, and 220 steps divide evenly among 5, 11, 12 or 21 points
)
COLOUR_JITTER = 0.04


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]  # with the images as uint8 pixels
    box_classes: Tensor  # [N]
    boxes: Tensor  # [N, 9] in the lidar frame
    line_classes: Tensor  # [M]
    lines: Tensor  # [M, LINE_POINTS, 2] in the ego frame


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # as the model takes them, with a batch axis
    examples: list[Example]
    continues: bool  # each example is the frame after the one in its place in the last batch


def paint(wanted: Mapping[str, InputSpec], scenes: int, seed: int) -> list[list[Example]]:
    """The frames of each scene, with the `wanted` inputs."""
    wanted = {**wanted, IMAGES: wanted[IMAGES].model_copy(update={"dtype": "uint8"})}
    drives = (Scene(FIRST_SEED + seed, number, FRAMES) for number in range(scenes))
    return [[_example(drive.frame(index), wanted) for index in range(FRAMES)] for drive in drives]


def _example(frame: Frame, wanted: Mapping[str, InputSpec]) -> Example:
    assert frame.objects is not None
    inputs, _ = frame_inputs(frame, wanted, (), frame.token)
    line_classes, lines = frame.map_labels("ego", LINE_POINTS)
    return Example(
        {name: torch.from_numpy(x.astype(wanted[name].dtype)) for name, x in inputs.items()},
        torch.from_numpy(frame.objects.classes),
        torch.from_numpy(frame.objects.boxes).float(),
        torch.from_numpy(line_classes),
        torch.from_numpy(lines[..., :2]).float(),
    )


def batches(
    scenes: list[list[Example]], image: ImageSpec, size: int, clip: int, seed: int
) -> Iterator[Batch]:
    """Without end. Each place in a batch plays `clip` frames of a scene in order, then moves to another."""
    rng = np.random.default_rng(seed)
    clips = [scene[start : start + clip] for scene in scenes for start in range(0, FRAMES - clip + 1, clip)]
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in (image.mean, image.std))
    while True:
        order = rng.permutation(max(len(clips), size)) % len(clips)
        for chosen in order[: len(order) // size * size].reshape(-1, size):
            gain = torch.from_numpy(rng.normal(1, COLOUR_JITTER, (size, 1, 3, 1, 1))).float()
            for index in range(clip):
                examples = [clips[x][index] for x in chosen]
                inputs = {x: torch.stack([each.inputs[x] for each in examples]) for x in examples[0].inputs}
                inputs[IMAGES] = inputs[IMAGES].float().mul_(gain / (255 * std)).sub_(mean / std)
                yield Batch(inputs, examples, index > 0)

"""From a picture file to an input tensor. Calibration, `check` and `run` all come through here."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from edgeexport.data.sample import Region
from edgeexport.errors import UserError, first_line
from edgeexport.recipe import ImageSpec

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".avif",
)
LETTERBOX_GREY = (114, 114, 114)


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB. An alpha channel is dropped."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            # Pillow's own conversion would clip these modes at 255.
            if image.mode.startswith("I"):
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            elif image.mode == "F" and np.asarray(image).max() <= 1:
                image = image.point(lambda level: level * 255 + 0.5)
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {path}: {first_line(error)} Replace or remove it.") from None


def channel_axis(shape: Sequence[int | None]) -> int | None:
    """Where the colours lie in a shape that can hold pictures, counted from the end: -3 or -1."""
    if len(shape) >= 3:
        for axis in (-3, -1):
            if shape[axis] in (1, 3):
                return axis
    return None


def to_pixels(image: Image.Image, shape: Sequence[int], spec: ImageSpec) -> tuple[np.ndarray, Region]:
    """uint8 pixels of the last three axes of `shape`, and the part of the picture that they span."""
    planar = channel_axis(shape) == -3
    height, width = shape[-2:] if planar else shape[-3:-1]
    image, region = _resize(image, width, height, spec.resize)
    pixels = np.asarray(image.convert("L"))[..., None] if spec.color == "grey" else np.asarray(image)
    if spec.color == "bgr":
        pixels = pixels[..., ::-1]
    return pixels.transpose(2, 0, 1) if planar else pixels, region


def _resize(image: Image.Image, width: int, height: int, mode: str) -> tuple[Image.Image, Region]:
    if mode == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR), (0, 0, *image.size)
    scale = (min if mode == "letterbox" else max)(width / image.width, height / image.height)
    w, h = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    left, top = int((width - w) / 2), int((height - h) / 2)  # negative where the picture is cropped
    canvas = Image.new("RGB", (width, height), LETTERBOX_GREY)
    canvas.paste(image.resize((w, h), Image.Resampling.BILINEAR), (left, top))
    x, y = image.width / w, image.height / h
    return canvas, (-left * x, -top * y, (width - left) * x, (height - top) * y)


def normalize(pixels: np.ndarray, spec: ImageSpec) -> np.ndarray:
    mean, std = statistics(pixels, spec)
    return (pixels.astype(np.float32) / 255 - mean) / std


def denormalize(tensor: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """The uint8 pixels that `normalize` turns into this tensor."""
    mean, std = statistics(tensor, spec)
    return np.rint((tensor * std + mean) * 255).clip(0, 255).astype(np.uint8)


def statistics(array: np.ndarray, spec: ImageSpec) -> tuple[np.ndarray, np.ndarray]:
    shape = (-1, 1, 1) if channel_axis(array.shape) == -3 else (-1,)
    return np.array(spec.mean, np.float32).reshape(shape), np.array(spec.std, np.float32).reshape(shape)

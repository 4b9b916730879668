"""Seeded scenes cut and pasted from the openly licensed photos inside scikit-image's wheel.

A dozen photos alone would leave most of a detector's channels unexercised. So the scenes vary as real photos
do: in the scale and number of objects, in clutter, and in colour and exposure.
"""

import functools
from importlib import resources

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

SIZE = (640, 480)

# Each is CC0 or in the public domain by scikit-image's documentation, and needs no download.
# The boxes, as fractions (left, top, right, bottom), frame what a detector may take for an object.
SUBJECTS: dict[str, list[tuple[float, float, float, float]]] = {
    "astronaut.png": [(0.03, 0.02, 0.72, 1.0), (0.28, 0.02, 0.6, 0.5), (0.68, 0.0, 0.92, 0.58)],
    "camera.png": [(0.0, 0.11, 0.66, 1.0), (0.42, 0.24, 0.82, 1.0)],
    "chelsea.png": [(0.05, 0.0, 0.9, 1.0)],
    "coffee.png": [(0.12, 0.03, 0.82, 0.98), (0.27, 0.03, 0.7, 0.78)],
    "rocket.jpg": [(0.28, 0.25, 0.72, 1.0)],
    "coins.png": [(0.03, 0.05, 0.5, 0.5)],
    "clock_motion.png": [(0.3, 0.25, 0.75, 0.75)],
}
TEXTURES = ("brick.png", "grass.png", "gravel.png", "text.png", "hubble_deep_field.jpg")
_SUBJECT_ODDS = np.array([5, 4, 3, 4, 2, 1, 1]) / 20  # people are the commonest subject of real photos


def photo(index: int, seed: int = 0) -> Image.Image:
    """Scene number `index`: the same picture for the same two numbers."""
    rng = np.random.default_rng([seed, index])
    # Five kinds, so that holding out every fourth scene takes some of each.
    scene = (_view, _collage, _mosaic, _collage, _crowd)[index % 5](rng)
    return _expose(scene, rng)


@functools.cache
def _open(name: str) -> Image.Image:
    with (resources.files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def _subject(rng: np.random.Generator) -> str:
    return str(rng.choice(list(SUBJECTS), p=_SUBJECT_ODDS))


def _restyle(image: Image.Image, name: str, rng: np.random.Generator) -> Image.Image:
    """Mirror half of the pictures, tint most grey ones, and turn the hue of some that have colour."""
    if rng.random() < 0.5:
        image = ImageOps.mirror(image)
    red, green, _ = _open(name).resize((8, 8)).split()
    if red.tobytes() == green.tobytes():
        if rng.random() < 0.85:
            dark, middle, light = (tuple(rng.integers(low, low + 90, 3).tolist()) for low in (0, 75, 166))
            return ImageOps.colorize(image.convert("L"), dark, light, middle)
    elif rng.random() < 0.35:
        hue, *rest = image.convert("HSV").split()
        turn = int(rng.integers(256))
        return Image.merge("HSV", (hue.point(lambda level: (level + turn) % 256), *rest)).convert("RGB")
    return image


def _crop(name: str, size: tuple[int, int], least: float, rng: np.random.Generator) -> Image.Image:
    """A random window that spans at least the fraction `least` of each side."""
    image = _open(name)
    width, height = np.array(image.size) * np.minimum(rng.uniform(least, 1) * rng.uniform(0.9, 1.15, 2), 1)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    window = image.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    return _restyle(window, name, rng)


def _view(rng: np.random.Generator) -> Image.Image:
    return _crop(_subject(rng), SIZE, 0.6, rng)


def _mosaic(rng: np.random.Generator) -> Image.Image:
    scene = Image.new("RGB", SIZE)
    cells = int(rng.integers(2, 4))
    xs, ys = (
        np.rint((np.arange(cells + 1) + np.pad(rng.uniform(-0.3, 0.3, cells - 1), 1)) * side / cells).astype(
            int
        )
        for side in SIZE
    )
    for row, column in np.ndindex(cells, cells):
        name = _subject(rng) if rng.random() < 0.8 else str(rng.choice(TEXTURES))
        size = (int(xs[column + 1] - xs[column]), int(ys[row + 1] - ys[row]))
        scene.paste(_crop(name, size, 0.65, rng), (int(xs[column]), int(ys[row])))
    return scene


def _backdrop(rng: np.random.Generator) -> Image.Image:
    """Textured ground below a sky or a blurred room."""
    scene = _crop(str(rng.choice(TEXTURES)), SIZE, 0.4, rng)
    size = (SIZE[0], int(SIZE[1] * rng.uniform(0.25, 0.7)))
    if rng.random() < 0.5:
        zenith = tuple(rng.integers((60, 120, 190), (200, 220, 256)).tolist())
        above = ImageOps.colorize(Image.linear_gradient("L").resize(size), zenith, "whitesmoke")
    else:
        above = _crop(_subject(rng), size, 0.3, rng).filter(ImageFilter.GaussianBlur(rng.uniform(0, 4)))
    scene.paste(above)
    return scene


def _paste_objects(scene: Image.Image, heights: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Heights are fractions of the scene's. Small objects go last, so that they stay visible."""
    for fraction in sorted(heights, reverse=True):
        name = _subject(rng)
        box = np.array(SUBJECTS[name][rng.integers(len(SUBJECTS[name]))]) * np.tile(_open(name).size, 2)
        height = int(fraction * SIZE[1])
        width = int(height * (box[2] - box[0]) / (box[3] - box[1]) * rng.uniform(0.75, 1.2))
        cut = _restyle(_open(name).resize((width, height), Image.Resampling.BICUBIC, tuple(box)), name, rng)
        mask = Image.new("L", cut.size)
        ImageDraw.Draw(mask).rounded_rectangle((2, 2, width - 3, height - 3), min(cut.size) // 3, fill=255)
        x, y = rng.uniform(0.1, 0.9, 2) * SIZE - np.array(cut.size) / 2
        scene.paste(cut, (int(x), int(y)), mask.filter(ImageFilter.GaussianBlur(1.5)))
    return scene


def _collage(rng: np.random.Generator) -> Image.Image:
    return _paste_objects(_backdrop(rng), rng.uniform(0.2, 0.8, rng.integers(1, 6)), rng)


def _crowd(rng: np.random.Generator) -> Image.Image:
    return _paste_objects(_backdrop(rng), rng.uniform(0.07, 0.4, rng.integers(8, 20)), rng)


def _expose(scene: Image.Image, rng: np.random.Generator) -> Image.Image:
    scene = ImageEnhance.Color(scene).enhance(rng.uniform(0.6, 1.4))
    scene = ImageEnhance.Contrast(scene).enhance(rng.uniform(0.8, 1.35))
    scene = ImageEnhance.Brightness(scene).enhance(rng.uniform(0.7, 1.25))
    return ImageEnhance.Sharpness(scene).enhance(rng.uniform(0.7, 2.5))

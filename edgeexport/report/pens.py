"""Colours and captions that all pictures share."""

import colorsys

from PIL import Image, ImageDraw, ImageFont


def caption(
    image: Image.Image, corner: tuple[float, float], text: str, fill: tuple[int, ...], size: int | None = None
) -> float:
    """Returns the caption's height."""
    pen, size = ImageDraw.Draw(image), size or max(12, image.width // 50)
    font = ImageFont.load_default(size)
    width, height = pen.textlength(text := " ".join(text.split()), font) + 6, size + 4
    x, y = max(0, min(corner[0], image.width - width)), corner[1]
    pen.rectangle((x, y, x + width, y + height), fill=fill)
    pen.text((x + 3, y + 1), text, fill="black", font=font)
    return height


def colour(label: int) -> tuple[int, ...]:
    """Steps of the golden angle keep the hues of nearby classes far apart."""
    saturation = 0.3 if label // 5 % 2 else 0.7  # a hue nearly returns after five steps, and after eight
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, saturation, 1.0))

"""Choosing which items are calibrated on, and which are held out."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items from all along the sequence, since neighbours tend to be alike."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def set_aside(items: Sequence[T], count: int) -> tuple[list[T], list[T]]:
    """The rest, and the last item of each of `count` equal stretches."""
    held = {(index + 1) * len(items) // count - 1 for index in range(count)}
    return [item for index, item in enumerate(items) if index not in held], [items[i] for i in sorted(held)]


def split(items: Sequence[T], samples: int) -> tuple[list[T], list[T]]:
    """Up to `samples` items to calibrate on, and the held-out quarter; empty only for a single item."""
    rest, held_out = set_aside(items, max(len(items) // 4, 1) if len(items) > 1 else 0)
    return spread(rest, samples), held_out

"""The geometry of the page's charts. The template draws them as SVG, which costs no plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """A linear scale that starts and ends on round numbers."""

    ticks: list[float]

    @classmethod
    def spanning(cls, values: Sequence[float], whole: bool = False) -> "Axis":
        low, high = min(values), max(values)
        rough = max((high - low) / 6, 1e-3 * abs(high), 1.0 if whole else 1e-6)
        decade = 10 ** math.floor(math.log10(rough))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)
        first = math.floor(low / step)
        return cls([step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def percent(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    style: str
    tooltip: str


@dataclass(frozen=True)
class Plot:
    """Dots joined in their order, and a level to reach."""

    dots: list[Dot]
    x: Axis
    y: Axis
    goal: float | None

    @classmethod
    def of(cls, dots: Sequence[Dot], goal: float | None = None, counted: bool = False) -> "Plot | None":
        dots = [dot for dot in dots if math.isfinite(dot.x) and math.isfinite(dot.y)]
        if not dots:
            return None
        heights = [dot.y for dot in dots] + ([] if goal is None else [goal])
        return cls(dots, Axis.spanning([dot.x for dot in dots], counted), Axis.spanning(heights), goal)

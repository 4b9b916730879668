"""The seeded world of the synthetic drive: a winding road with side streets, and the traffic on it.

Everything is laid out in road coordinates: `s` metres along the main road and `d` metres to its left.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from edgeexport.data.frame import BOX_CLASSES, MAP_CLASSES

SIGHT = 50.0  # metres of road before the start and after the end of a drive, and of each side street
CROSSING_DEPTH = 4.0
STREET_WIDTH = 7.0
SIZES = {  # length, width and height
    "car": (4.5, 1.9, 1.6),
    "truck": (6.8, 2.4, 2.8),
    "bus": (10.5, 2.7, 3.3),
    "barrier": (0.6, 2.4, 1.0),
    "pedestrian": (0.75, 0.75, 1.8),
}
DIVIDER, CROSSING, BOUNDARY = (MAP_CLASSES.index(x) for x in ("divider", "ped_crossing", "boundary"))


@dataclass(frozen=True)
class Junction:
    s: float
    sides: tuple[int, ...]  # 1 is left and -1 is right
    crossings: tuple[float, ...]  # where each begins


class World:
    """`length` is how far the vehicle will drive. `elements` and `roads` are in world coordinates."""

    def __init__(self, rng: np.random.Generator, length: float) -> None:
        self.start, self.end = -SIGHT, length + SIGHT
        self._s = np.arange(self.start, self.end + 1.0)
        # Bends keep a radius above 110 m, so that side streets do not meet.
        waves = rng.uniform(0, 0.0045, 2) * np.sin(
            self._s[:, None] / rng.uniform(25, 70, 2) + rng.uniform(0, 7, 2)
        )
        self._heading = rng.uniform(-np.pi, np.pi) + waves.sum(1).cumsum()
        self._centre = complex(*rng.uniform(300, 1800, 2)) + np.exp(1j * self._heading).cumsum()

        count = int(rng.integers(2, 5))
        self.edges = (np.arange(count + 1) - count / 2) * rng.uniform(3.3, 4.0)  # of the lanes, right to left
        self.lanes, self.half = (self.edges[1:] + self.edges[:-1]) / 2, float(self.edges[-1])
        self.own_lane = int(rng.integers((count + 1) // 2))
        self.speed = rng.uniform(4, 10)
        self.junctions = self._junctions(rng)
        self.elements = [(label, self.line(path)) for label, path in self._elements()]
        streets = [[(x.s, 0.0), (x.s, side * SIGHT)] for x in self.junctions for side in x.sides]
        self.roads = [self.line(path, 10) for path in [[(self.start, 0.0), (self.end, 0.0)], *streets]]
        self._traffic(rng)

    def place(self, s: np.ndarray | float, d: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Positions [..., 2] in the world, and the road's heading there."""
        heading = np.interp(s, self._s, self._heading)
        point = np.interp(s, self._s, self._centre) + 1j * d * np.exp(1j * heading)
        return np.stack([point.real, point.imag], -1), heading

    def line(self, path: list[tuple[float, float]], step: float = 2.0) -> np.ndarray:
        """A path of (s, d) as world points [N, 2], close enough to follow the bends."""
        pieces = [
            np.linspace(a, b, int(abs(b[0] - a[0]) / step) + 1, endpoint=False)
            for a, b in itertools.pairwise(path)
        ]
        return self.place(*np.concatenate([*pieces, path[-1:]]).T)[0]

    def area(self, s: tuple[float, float], d: tuple[float, float]) -> np.ndarray:
        return self.line(_ring(s, d))

    def objects(self, time: float) -> np.ndarray:
        """The boxes [N, 9] of all `classes`, in the world. Those that have left the road's ends are NaN."""
        s = self._starts + self._speeds * time
        centres, heading = self.place(s, self._offsets)
        velocity = (self.place(s + 0.1 * self._speeds, self._offsets)[0] - centres) / 0.1
        boxes = np.column_stack(
            [centres, self._sizes[:, 2] / 2, self._sizes, heading + self._turns, velocity]
        )
        return np.where(((s > self.start) & (s < self.end))[:, None], boxes, np.nan)

    def _junctions(self, rng: np.random.Generator) -> list[Junction]:
        found, s = [], self.start + rng.uniform(12, 60)
        while s < self.end - 12:
            gap = STREET_WIDTH / 2 + 1
            starts = [x for x in (s - gap - CROSSING_DEPTH, s + gap) if rng.random() < 0.75]
            found.append(Junction(s, [(1,), (-1,), (1, -1)][rng.integers(3)], tuple(starts)))
            s += rng.uniform(40, 75)
        return found

    def stretches(self) -> list[tuple[float, float]]:
        """The parts of the main road between junctions, where lanes are marked."""
        gap = STREET_WIDTH / 2 + CROSSING_DEPTH + 2
        ends = [self.start, *(x.s + side * gap for x in self.junctions for side in (-1, 1)), self.end]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _elements(self) -> list[tuple[int, list[tuple[float, float]]]]:
        found = [(DIVIDER, [(a, d), (b, d)]) for a, b in self.stretches() for d in self.edges[1:-1]]
        for junction in self.junctions:
            across = (-self.half, self.half)
            found += [(CROSSING, _ring((s, s + CROSSING_DEPTH), across)) for s in junction.crossings]
            found += [
                (DIVIDER, [(junction.s, x * (self.half + 1)), (junction.s, x * SIGHT)])
                for x in junction.sides
            ]
        for side in (1, -1):
            kerb, far = side * self.half, side * SIGHT
            path = [(self.start, kerb)]
            for s in (x.s for x in self.junctions if side in x.sides):
                before, after = s - STREET_WIDTH / 2, s + STREET_WIDTH / 2
                found.append((BOUNDARY, [*path, (before, kerb), (before, far)]))
                path = [(after, far), (after, kerb)]
            found.append((BOUNDARY, [*path, (self.end, kerb)]))
        return found

    def _traffic(self, rng: np.random.Generator) -> None:
        """All that share a lane share a speed, so nothing collides."""
        vehicles = ["car", "car", "car", "truck", "bus"]
        rows = []  # d, speed, turn against the road, gaps, kinds
        for index, d in enumerate(self.lanes):
            speed = self.speed if index == self.own_lane else rng.uniform(3, 11) * (-1 if d > 0.1 else 1)
            rows.append((d, speed, np.pi * (speed < 0), (16, 50), vehicles))
        for side in (1, -1):
            speed = rng.uniform(0.8, 1.6) * rng.choice([-1, 1])
            rows.append((side * (self.half + 0.8), 0, np.pi / 2, (15, 60), ["barrier"]))
            rows.append((side * (self.half + 2.2), speed, np.pi * (speed < 0), (8, 45), ["pedestrian"]))
            rows.append((side * (self.half + rng.uniform(6, 16)), 0, np.nan, (14, 55), vehicles[:4]))
        span, found = self.end - self.start, []
        for d, speed, turn, gaps, kinds in rows:
            for s in self.start - 3 * span + rng.uniform(*gaps, int(7 * span / gaps[0])).cumsum():
                in_our_place = d == self.lanes[self.own_lane] and abs(s) < 12
                in_a_street = speed == 0 and any(abs(s - x.s) < STREET_WIDTH for x in self.junctions)
                if s < self.end + 3 * span and not in_our_place and not in_a_street:
                    found.append((s, d, speed, turn, BOX_CLASSES.index(kinds[rng.integers(len(kinds))])))
        self._starts, self._offsets, self._speeds, turns, classes = np.array(found).T
        self._turns = np.where(np.isnan(turns), rng.uniform(-np.pi, np.pi, len(turns)), turns)  # parked
        self.classes = classes.astype(np.int64)
        sizes = np.array([SIZES[BOX_CLASSES[label]] for label in self.classes])
        self._sizes = sizes * rng.uniform(0.96, 1.04, sizes.shape)


def _ring(s: tuple[float, float], d: tuple[float, float]) -> list[tuple[float, float]]:
    return [(s[0], d[0]), (s[1], d[0]), (s[1], d[1]), (s[0], d[1]), (s[0], d[0])]

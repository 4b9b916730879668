"""Rigid motions, 3D boxes and polylines, as NumPy arrays in metres.

A box is (x, y, z of its centre, length, width, height, heading, then optionally vx, vy). The heading is
counter-clockwise from +x to the length axis. Matrices are 4x4 and act on columns.
"""

import itertools

import numpy as np

# Corner k has the signs of the bits of k along length, width and height.
_SIGNS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
FACES = np.array([[4, 6, 7, 5], [0, 1, 3, 2], [2, 3, 7, 6], [0, 4, 5, 1], [1, 5, 7, 3]])
"""The corners around a box's front, back, left, right and top."""


def planar_pose(x: float, y: float, heading: float, z: float = 0.0) -> np.ndarray:
    cos, sin = np.cos(heading), np.sin(heading)
    return np.array([[cos, -sin, 0, x], [sin, cos, 0, y], [0, 0, 1, z], [0, 0, 0, 1]])


def moved(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Points [..., 3] under an affine matrix."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def moved_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Boxes [N, 7 or more] in another frame. They stay upright, so a slight tilt moves only their centres."""
    result, turn = np.array(boxes[:, :9], np.float64), matrix[:2, :2].T
    result[:, :3] = moved(boxes[:, :3], matrix)
    ahead = np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], -1) @ turn
    result[:, 6] = np.arctan2(ahead[:, 1], ahead[:, 0])
    if boxes.shape[1] >= 9:
        result[:, 7:9] = boxes[:, 7:9] @ turn
    return result


def corners(boxes: np.ndarray) -> np.ndarray:
    """[N, 8, 3]"""
    x, y, z = np.moveaxis(_SIGNS * boxes[:, None, 3:6], -1, 0)
    cos, sin = np.cos(boxes[:, 6:7]), np.sin(boxes[:, 6:7])
    return np.stack([x * cos - y * sin, x * sin + y * cos, z], -1) + boxes[:, None, :3]


def resampled(line: np.ndarray, count: int) -> np.ndarray:
    """`count` points at equal distances along a polyline [points, axes]."""
    along = np.concatenate([[0], np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum()])
    places = np.linspace(0, along[-1], count)
    return np.stack([np.interp(places, along, values) for values in line.T], -1)


def cut(line: np.ndarray, margins: np.ndarray) -> list[np.ndarray]:
    """The pieces of a polyline where `margins`, a linear function given at its points, is not negative."""
    inside = margins >= 0
    if inside.all() or not inside.any():
        return [line] if inside.any() else []
    before = np.flatnonzero(inside[:-1] != inside[1:])
    share = (margins[before] / (margins[before] - margins[before + 1]))[:, None]
    crossings = line[before] + share * (line[before + 1] - line[before])
    runs = np.split(line, before + 1)
    return [
        np.concatenate([crossings[max(index - 1, 0) : index], runs[index], crossings[index : index + 1]])
        for index in range(0 if inside[0] else 1, len(runs), 2)
    ]


def cut_ring(ring: np.ndarray, margins: np.ndarray) -> list[np.ndarray]:
    """As `cut`, for the outline of an area, whose last point is its first. The result is closed too."""
    pieces = cut(ring, margins)
    return pieces if (margins >= 0).all() or not pieces else [np.concatenate([*pieces, pieces[0][:1]])]


def _cut_line(line: np.ndarray, margins: np.ndarray) -> list[np.ndarray]:
    """As `cut`, but a loop is not broken where it begins."""
    pieces = cut(line, margins)
    if len(pieces) > 1 and np.array_equal(pieces[-1][-1], pieces[0][0]):
        return [np.concatenate([pieces[-1], pieces[0][1:]]), *pieces[1:-1]]
    return pieces


def clipped(line: np.ndarray, reach: tuple[float, float], is_area: bool = False) -> list[np.ndarray]:
    """What lies within `reach` of the origin along x and y. The outline of an area stays closed."""
    knife, pieces = cut_ring if is_area else _cut_line, [line]
    for axis, sign in itertools.product((0, 1), (1, -1)):
        pieces = [part for piece in pieces for part in knife(piece, reach[axis] - sign * piece[:, axis])]
    return pieces

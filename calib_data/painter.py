"""Camera pictures of the synthetic world.

The ground is one texture, which a camera sees through a homography. Pixels are palette indices, a material
times SHADES plus a shade, so a picture costs one byte a pixel until its colours are looked up.
"""

import itertools

import numpy as np
from PIL import Image, ImageDraw

from edgeexport.calib_data.roads import CROSSING, CROSSING_DEPTH, DIVIDER, SIGHT, STREET_WIDTH, World
from edgeexport.data.frame import BOX_CLASSES
from edgeexport.data.shapes import FACES, corners, cut_ring

TEXEL = 0.1  # metres
PAINT_WIDTH = 0.4  # metres: wider than real paint, to show in small pictures
NEAR = 0.2  # metres in front of a camera, where faces are cut
SMOOTH_BELOW = 500  # pixels of width; smaller pictures are painted at twice their size
SHADES = 8
COLOURS = {
    "grass": (72, 112, 58),
    "pavement": (168, 156, 138),
    "asphalt": (62, 62, 68),
    "worn asphalt": (88, 88, 92),
    "crossing": (190, 160, 50),
    "paint": (240, 240, 235),
    "sky": (150, 185, 230),
    "skyline": (118, 120, 132),
    "car": (200, 45, 45),
    "truck": (45, 85, 215),
    "bus": (35, 190, 185),
    "barrier": (250, 130, 20),
    "pedestrian": (220, 60, 210),
}
INDEX = {name: SHADES * number for number, name in enumerate(COLOURS)}
FACE_SHADES = (7, 0, 3, 3, 5)  # a bright front and a dark back show the heading


class Painter:
    def __init__(self, world: World, rng: np.random.Generator) -> None:
        spread = np.array([0.35 if name in BOX_CLASSES or name == "skyline" else 0.1 for name in COLOURS])
        shades = 1 + spread[:, None, None] * np.linspace(-1, 1, SHADES)[:, None]
        colours = np.array(list(COLOURS.values())) * rng.uniform(0.92, 1.08, (len(COLOURS), 3))
        light = rng.uniform(0.7, 1.15) * rng.uniform(0.94, 1.06, 3)
        self._palette = (colours[:, None] * shades * light).clip(0, 255).astype(np.uint8).tobytes()
        # For each degree of bearing, the tangent of the skyline's elevation, and its shade.
        widths = rng.integers(2, 12, 180)
        self._skyline = np.repeat(rng.uniform(0.01, 0.2, 180), widths)[:360]
        self._walls = np.repeat(rng.integers(SHADES, size=180), widths)[:360] + INDEX["skyline"]

        outline = world.area((world.start, world.end), (-SIGHT, SIGHT))
        self._origin = outline.min(0)
        self._ground = self._paint_ground(world, np.ceil(np.ptp(outline, axis=0) / TEXEL).astype(int), rng)

    def _paint_ground(self, world: World, size: np.ndarray, rng: np.random.Generator) -> Image.Image:
        image = Image.new("L", tuple(size.tolist()), INDEX["grass"])
        pen, whole = ImageDraw.Draw(image), (world.start, world.end)

        def texels(points: np.ndarray) -> list[float]:
            return ((points - self._origin) / TEXEL).ravel().tolist()

        def fill(s: tuple[float, float], d: tuple[float, float], material: str) -> None:
            pen.polygon(texels(world.area(s, d)), INDEX[material])

        for margin, material in ((3, "pavement"), (0, "asphalt")):
            fill(whole, (-world.half - margin, world.half + margin), material)
            reach = STREET_WIDTH / 2 + margin
            for junction in world.junctions:
                for side in junction.sides:
                    fill((junction.s - reach, junction.s + reach), (0, side * SIGHT), material)
        for stretch in world.stretches():
            for lane in list(itertools.pairwise(world.edges))[1::2]:
                fill(stretch, lane, "worn asphalt")
        for label, line in world.elements:
            if label == DIVIDER:
                pen.line(texels(line), INDEX["paint"], round(PAINT_WIDTH / TEXEL))
            elif label == CROSSING:
                pen.polygon(texels(line), INDEX["crossing"])
        for s in (s for junction in world.junctions for s in junction.crossings):
            for d in np.arange(0.3 - world.half, world.half - 0.6, 1.2):
                fill((s, s + CROSSING_DEPTH), (d, d + 0.6), "paint")
        grain = np.tile(rng.integers(SHADES, size=(256, 256), dtype=np.uint8), size[::-1] // 256 + 1)
        return Image.fromarray(np.asarray(image) + grain[: size[1], : size[0]])

    def picture(
        self,
        intrinsics: np.ndarray,
        pose: np.ndarray,
        boxes: np.ndarray,
        classes: np.ndarray,
        size: tuple[int, int],
    ) -> Image.Image:
        """`intrinsics` are for a picture of 1 by 1, and `pose` is camera to world, as the `boxes` are."""
        factor = 2 if size[0] < SMOOTH_BELOW else 1
        width, height = size[0] * factor, size[1] * factor
        rays = pose[:3, :3] @ np.linalg.inv(np.diag([width, height, 1]) @ intrinsics)  # of (u, v, 1)
        horizon = int(
            np.clip(max(-(rays[2, 0] * u + rays[2, 2]) / rays[2, 1] for u in (0, width)) + 1, 1, height - 1)
        )
        image = Image.new("P", (width, height))
        image.paste(self._sky(rays, width, horizon), (0, 0))
        image.paste(self._floor(rays, pose[:3, 3], horizon, (width, height - horizon)), (0, horizon))
        _paint_boxes(image, np.linalg.inv(rays), pose[:3, 3], boxes, classes)
        image.putpalette(self._palette)
        return image.convert("RGB").reduce(factor)

    def _sky(self, rays: np.ndarray, width: int, horizon: int) -> Image.Image:
        x, y, _ = rays @ np.stack([np.arange(width), np.full(width, horizon), np.ones(width)])
        bearing = np.degrees(np.arctan2(y, x)).astype(int) % 360
        rise = (np.arange(horizon, 0, -1) * -rays[2, 1])[:, None]
        sky = (INDEX["sky"] + (SHADES - 1 - 18 * rise).clip(0)).astype(np.uint8)
        walls = self._walls[bearing].astype(np.uint8)
        return _indexed(Image.fromarray(np.where(rise < self._skyline[bearing] * np.hypot(x, y), walls, sky)))

    def _floor(self, rays: np.ndarray, eye: np.ndarray, top: int, size: tuple[int, int]) -> Image.Image:
        # A ray r meets the ground at eye - r * eye_z / r_z.
        to_texel = np.vstack(
            [(np.outer(eye[:2] - self._origin, rays[2]) - eye[2] * rays[:2]) / TEXEL, rays[2]]
        )
        to_texel[:, 2] += top * to_texel[:, 1]
        coefficients = (to_texel / to_texel[2, 2]).ravel()[:8].tolist()
        grass = INDEX["grass"] + SHADES // 2
        return _indexed(
            self._ground.transform(size, Image.Transform.PERSPECTIVE, coefficients, fillcolor=grass)
        )


def _indexed(image: Image.Image) -> Image.Image:
    return Image.frombytes("P", image.size, image.tobytes())


def _paint_boxes(
    image: Image.Image, project: np.ndarray, eye: np.ndarray, boxes: np.ndarray, classes: np.ndarray
) -> None:
    """The faces that look at the camera, from far to near."""
    pen, points = ImageDraw.Draw(image), corners(boxes) - eye
    centres = points[:, FACES].mean(2)
    facing = ((centres - points.mean(1, keepdims=True)) * centres).sum(-1) < 0
    seen = points @ project.T  # (u d, v d, d)
    u, depth = seen[..., 0], seen[..., 2]
    facing &= ((depth > NEAR).any(1) & (u > 0).any(1) & (u < image.width * depth).any(1))[:, None]
    order = np.argsort(-np.linalg.norm(boxes[:, :2] - eye[:2], axis=1))
    for place, face in np.argwhere(facing[order]).tolist():
        ring = seen[order[place], [*FACES[face], FACES[face, 0]]]
        colour = INDEX[BOX_CLASSES[classes[order[place]]]] + FACE_SHADES[face]
        for part in cut_ring(ring, ring[:, 2] - NEAR):
            pen.polygon((part[:, :2] / part[:, 2:]).ravel().tolist(), colour)

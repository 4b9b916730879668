"""Standard-definition maps: the centre lines of the roads around a vehicle, as a raster in its ego frame.

The ego frame has x forward and y left, in metres. Row 0 of a raster is its lowest y, column 0 its lowest x.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from edgeexport.errors import UserError, first_line

SIZE = (50, 100)  # rows and columns
EXTENT = (60.0, 30.0)  # metres along x and y, centred on the vehicle
LINE_WIDTH = 1.8  # metres
# The values of OpenStreetMap's `highway` key on which cars drive.
_LINKED = ("motorway", "trunk", "primary", "secondary", "tertiary")
ROADS = (
    *_LINKED,
    *(f"{kind}_link" for kind in _LINKED),
    "unclassified",
    "residential",
    "living_street",
    "road",
)


@dataclass(frozen=True)
class GpsPose:
    """Degrees on WGS 84. The heading is the vehicle's, clockwise from true north, as receivers report it."""

    latitude: float
    longitude: float
    heading: float

    def __post_init__(self) -> None:
        if not (abs(self.latitude) <= 90 and abs(self.longitude) <= 180 and math.isfinite(self.heading)):
            raise UserError(
                f"{self}: expected a latitude within 90 degrees, a longitude within 180 and a finite "
                "heading. Check their order."
            )


class RoadMap:
    """The roads of an OpenStreetMap file (.osm, .osm.bz2 or .osm.pbf), read once for any number of poses."""

    def __init__(self, path: str | Path, kinds: Iterable[str] = ROADS) -> None:
        try:
            import osmium
            from pyproj import Geod
        except ImportError as error:
            raise UserError(
                f"Reading OpenStreetMap files needs {error.name}. Run: pip install 'edgeexport[osm]'"
            ) from error
        self._path, self._earth = Path(path), Geod(ellps="WGS84")
        if not self._path.is_file():
            raise UserError(f"The map file {path} does not exist.")
        kinds = list(kinds)
        ways = osmium.FileProcessor(self._path).with_locations()
        ways = ways.with_filter(osmium.filter.TagFilter(*(("highway", kind) for kind in kinds)))
        try:
            # An extract may cut a way, which then names nodes that the file lacks.
            segments = [
                [(a.lon, a.lat), (b.lon, b.lat)]
                for way in ways
                if isinstance(way, osmium.osm.Way)
                for a, b in pairwise(way.nodes)
                if a.location.valid() and b.location.valid()
            ]
        except (RuntimeError, ValueError, osmium.InvalidLocationError) as error:
            raise UserError(
                f"Cannot read {path} as an OpenStreetMap file: {first_line(error)} Export it again."
            ) from error
        if not segments:
            raise UserError(
                f"{path}: expected ways whose `highway` is one of {', '.join(kinds)}, with their nodes; "
                "found none. Export a larger area, or name other kinds."
            )
        self._segments = np.array(segments)  # [segments, 2 ends, (longitude, latitude)]

    def roads(self, pose: GpsPose) -> np.ndarray:
        """All straight pieces of road [segments, 2 ends, (x, y)], in the ego frame."""
        longitudes, latitudes = np.moveaxis(self._segments, -1, 0)
        x, y = (np.full_like(longitudes, degrees) for degrees in (pose.longitude, pose.latitude))
        # Bearing and distance are the azimuthal equidistant projection about the vehicle.
        bearing, _, distance = self._earth.inv(x, y, longitudes, latitudes)
        angle = np.radians(pose.heading - bearing)
        return np.stack((distance * np.cos(angle), distance * np.sin(angle)), -1)

    def raster(
        self, pose: GpsPose, size: tuple[int, int] = SIZE, extent: tuple[float, float] = EXTENT
    ) -> np.ndarray:
        """As `rasterize`. A pose that the file does not cover is an error: its raster would say "no road"."""
        roads = self.roads(pose)
        reach = math.hypot(*extent) / 2
        low, high = roads.min(1), roads.max(1)
        if (low.min(0) > reach).any() or (high.max(0) < -reach).any():
            west, south = self._segments.min((0, 1))
            east, north = self._segments.max((0, 1))
            raise UserError(
                f"{pose} is outside {self._path.name}, whose roads span latitudes {south:.4f} to {north:.4f} "
                f"and longitudes {west:.4f} to {east:.4f}. Check the pose, or export a larger area."
            )
        return rasterize(roads[((low <= reach) & (high >= -reach)).all(1)], size, extent)


def rasterize(
    roads: Iterable[np.ndarray], size: tuple[int, int] = SIZE, extent: tuple[float, float] = EXTENT
) -> np.ndarray:
    """Polylines [points, (x, y)] in the ego frame to a float32 raster [1, rows, columns] in [0, 1].

    Edges fade over one cell, so the raster also tells where in a cell a road lies.
    """
    cell = np.divide(extent, size[::-1])
    rows, columns = np.indices(size)
    centres = (np.stack((columns, rows), -1) + 0.5) * cell - np.divide(extent, 2)
    distance = np.full(size, np.inf)
    for road in roads:
        for start, end in pairwise(np.asarray(road, dtype=np.float64)):
            offset, step = centres - start, end - start
            along = np.clip(offset @ step / max(step @ step, 1e-12), 0, 1)
            distance = np.minimum(distance, np.linalg.norm(offset - along[..., None] * step, axis=-1))
    return np.clip((LINE_WIDTH / 2 - distance) / cell.max() + 0.5, 0, 1)[None].astype(np.float32)

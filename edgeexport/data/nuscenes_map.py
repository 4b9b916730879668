"""Map labels from nuScenes' map expansion, in MapTR's three classes."""

from typing import Any

import numpy as np
import shapely

from edgeexport.data.frame import MAP_CLASSES, MAP_REACH
from edgeexport.data.shapes import moved, planar_pose

LINES = {"divider": ("road_divider", "lane_divider")}
AREAS = {"ped_crossing": ("ped_crossing",), "boundary": ("road_segment", "lane")}  # outlines of their union
SURROUNDS = 1.5 * MAP_REACH[0]  # metres; holds the whole map at any heading


class VectorMap:
    """One location's file, as JSON."""

    def __init__(self, document: dict[str, Any]) -> None:
        nodes = {row["token"]: (row["x"], row["y"]) for row in document["node"]}

        def path(row: dict[str, Any], key: str = "node_tokens") -> list[tuple[float, float]]:
            return [nodes[token] for token in row[key]]

        shapes = {
            row["token"]: shapely.LineString(path(row)) for row in document["line"] if len(path(row)) > 1
        }
        for row in document["polygon"]:
            holes = [ring for ring in map(path, row["holes"]) if len(ring) > 2]
            if len(outline := path(row, "exterior_node_tokens")) > 2:
                shapes[row["token"]] = shapely.Polygon(outline, holes)
        self._trees = {}
        for classes, key in ((LINES, "line_token"), (AREAS, "polygon_token")):
            for name, layers in classes.items():
                found = [shapes.get(row[key]) for layer in layers for row in document[layer]]
                self._trees[name] = shapely.STRtree([x for x in found if x is not None and x.is_valid])

    def elements(self, ego_pose: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """As `Frame.elements`. The map is flat, so only the vehicle's place and heading count."""
        x, y = ego_pose[:2, 3]
        to_ego = np.linalg.inv(planar_pose(x, y, np.arctan2(ego_pose[1, 0], ego_pose[0, 0])))
        patch, found = shapely.Point(x, y).buffer(SURROUNDS), []
        for name, tree in self._trees.items():
            lines = tree.geometries[tree.query(patch)]
            if name in AREAS:
                lines = shapely.get_rings(shapely.get_parts(shapely.union_all(lines)))
            points = (np.pad(shapely.get_coordinates(line), ((0, 0), (0, 1))) for line in lines)
            found += [(MAP_CLASSES.index(name), moved(line, to_ego)) for line in points]
        return found

import dataclasses

import pytest

from edgeexport.calib_data.drive import Scene
from edgeexport.data.shapes import planar_pose
from tests.driving.root import write_root


@pytest.fixture(scope="session")
def scenes():
    """Small pictures, each taken a little farther along the road than the lidar's sweep."""

    def staggered(frame):
        cameras = [
            dataclasses.replace(
                camera,
                size=(320, 180),
                intrinsics=camera.intrinsics * [[0.2], [0.2], [1]],
                ego_pose=frame.ego_pose @ planar_pose(0.05 * (index + 1), 0, 0),
            )
            for index, camera in enumerate(frame.cameras)
        ]
        return dataclasses.replace(frame, cameras=cameras)

    return {f"scene-{n}": [staggered(Scene(5, n, 2).frame(i)) for i in range(2)] for n in range(3)}


@pytest.fixture(scope="session")
def root(scenes, tmp_path_factory):
    return write_root(tmp_path_factory.mktemp("nuscenes"), scenes)

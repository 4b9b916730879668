"""nuScenes roots from loose real samples: `python -m checks.nuscenes_root SHARED/data/nuscenes OUT`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from edgeexport.data.frame import BOX_CLASSES, CAMERAS, Boxes, Camera, Frame
from tests.driving.root import token, write_root

BORROWED = "Real pictures, with the mounting of the same vehicle on another day; no pose and no labels."


def frame_of(entry: dict[str, Any], folder: Path | None, first_id: int = 0) -> Frame:
    """Each camera's own ego pose follows from `lidar2cam`, which holds the motion between the exposures."""
    lidar2ego, ego_pose = np.array(entry["lidar2ego"]), np.array(entry["ego2global"])
    cameras = []
    for name in CAMERAS:
        row = entry["cameras"][name]
        to_ego, file = np.array(row["cam2ego"]), folder / row["file"] if folder else None
        own_pose = ego_pose @ lidar2ego @ np.linalg.inv(to_ego @ np.array(row["lidar2cam"]))
        size, intrinsics = (row["width"], row["height"]), np.array(row["intrinsic"])
        cameras.append(Camera(name, size, intrinsics, to_ego, own_pose, _reading(file)))
    rows = [x for x in entry["boxes"] if x["name"] in BOX_CLASSES and x["num_lidar_pts"] + x["num_radar_pts"]]
    classes = np.array([BOX_CLASSES.index(row["name"]) for row in rows])
    objects = Boxes(np.array([row["box"] for row in rows]), classes, first_id + np.arange(len(rows)))
    return Frame(entry["token"], entry["timestamp_us"] / 1e6, cameras, lidar2ego, ego_pose, objects=objects)


def _reading(file: Path | None) -> Any:
    return lambda size: file


def validation_scenes(folder: Path) -> dict[str, list[Frame]]:
    """The two validation scenes of v1.0-mini, without pictures. Their objects are not linked over time."""
    sequences = json.loads((folder / "sequences_no_images.json").read_text())["sequences"]
    return {
        name: [frame_of(entry, None, 1000 * index) for index, entry in enumerate(sequence["frames"])]
        for name, sequence in zip(("scene-0103", "scene-0916"), sequences, strict=True)
    }


def write_real_root(folder: Path, root: Path) -> Path:
    """Two frames with their own calibration and labels, and nine with a borrowed mounting.

    No two are neighbours in time, so each is a scene of its own.
    """
    samples = json.loads((folder / "samples.json").read_text())
    scenes = {f"labelled-{index}": [frame_of(x, folder)] for index, x in enumerate(samples["frames"])}
    vehicles = {"n015": scenes["labelled-0"][0], "n008": validation_scenes(folder)["scene-0103"][0]}
    for index, entry in enumerate(samples["uncalibrated_frames"]):
        front = entry["cameras"][CAMERAS[0]]
        rig = vehicles[Path(front["file"]).name[:4]]
        cameras = [
            dataclasses.replace(
                x, ego_pose=np.eye(4), read=_reading(folder / entry["cameras"][x.name]["file"])
            )
            for x in rig.cameras
        ]
        frame = Frame(token(front["file"]), front["timestamp_us"] / 1e6, cameras, rig.lidar2ego, np.eye(4))
        scenes[f"borrowed-{index}"] = [frame]
    return write_root(root, scenes, descriptions={name: BORROWED for name in scenes if "borrowed" in name})


if __name__ == "__main__":
    write_real_root(Path(sys.argv[1]), Path(sys.argv[2]))

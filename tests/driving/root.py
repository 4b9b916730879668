"""Writes driving frames as a nuScenes root, by the devkit's schema."""

import hashlib
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from edgeexport.data.frame import BOX_CLASSES
from edgeexport.data.nuscenes import CATEGORIES, LIDAR
from edgeexport.data.shapes import planar_pose

TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map"),
    *("sample", "sample_annotation", "sample_data", "scene", "sensor", "visibility"),
)
LAYERS = ("road_divider", "lane_divider", "ped_crossing", "road_segment", "lane")
LOCATION = "boston-seaport"
CATEGORY = {name: category for category, name in reversed(CATEGORIES.items())}


def token(*parts):
    return hashlib.md5(repr(parts).encode()).hexdigest()


def placement(matrix):
    rotation = Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True)
    return {"translation": matrix[:3, 3].tolist(), "rotation": rotation.tolist()}


def write_root(root, scenes, version="v1.0-mini", descriptions=None):
    """`scenes` are lists of frames by name. A camera may read a picture, a file to copy, or None."""
    tables = {name: {} for name in TABLES}
    chains = defaultdict(list)  # rows that point to each other through prev and next

    def add(table, key, chain=None, **row):
        row = tables[table].setdefault(key, {"token": key, **row})
        if chain is not None:
            chains[table, chain].append(row)
        return key

    def add_reading(scene, frame, channel, to_ego, ego_pose, camera=None):
        key, time = token(frame.token, channel), round(frame.timestamp * 1e6)
        sensor = add("sensor", token(channel), channel=channel, modality="camera" if camera else "lidar")
        mounting = {"camera_intrinsic": camera.intrinsics.tolist() if camera else [], **placement(to_ego)}
        file = f"samples/{channel}/{key}.{'jpg' if camera else 'pcd.bin'}"
        width, height = camera.size if camera else (0, 0)
        add(
            "sample_data",
            key,
            (scene, channel),
            sample_token=frame.token,
            ego_pose_token=add("ego_pose", key, timestamp=time, **placement(ego_pose)),
            calibrated_sensor_token=add(
                "calibrated_sensor", token(scene, channel), sensor_token=sensor, **mounting
            ),
            timestamp=time,
            fileformat="jpg" if camera else "pcd",
            is_key_frame=True,
            width=width,
            height=height,
            filename=file,
        )
        if camera and (picture := camera.read(camera.size)) is not None:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(picture, root / file) if isinstance(picture, Path) else picture.save(root / file)

    def add_objects(scene, frame):
        objects = frame.objects
        for box, label, number in zip(
            objects.boxes.tolist(), objects.classes, objects.ids.tolist(), strict=True
        ):
            name = CATEGORY[BOX_CLASSES[label]]
            category = add("category", token(name), name=name, description="")
            instance = add("instance", token(scene, number), category_token=category)
            add(
                "sample_annotation",
                token(frame.token, number),
                instance,
                sample_token=frame.token,
                instance_token=instance,
                visibility_token="",
                attribute_tokens=[],
                size=[box[4], box[3], box[5]],
                num_lidar_pts=1,
                num_radar_pts=0,
                **placement(frame.ego_pose @ frame.lidar2ego @ planar_pose(box[0], box[1], box[6], box[2])),
            )

    log = add("log", token("log"), logfile="", vehicle="", date_captured="", location=LOCATION)
    add("map", token("map"), log_tokens=[log], category="semantic_prior", filename="maps/empty.png")
    for name, frames in scenes.items():
        ends = {"first_sample_token": frames[0].token, "last_sample_token": frames[-1].token}
        description = (descriptions or {}).get(name, "")
        scene = add(
            "scene",
            token(name),
            name=name,
            description=description,
            log_token=log,
            nbr_samples=len(frames),
            **ends,
        )
        for frame in frames:
            add("sample", frame.token, scene, timestamp=round(frame.timestamp * 1e6), scene_token=scene)
            add_reading(scene, frame, LIDAR, frame.lidar2ego, frame.ego_pose)
            for camera in frame.cameras:
                add_reading(scene, frame, camera.name, camera.to_ego, camera.ego_pose, camera)
            if frame.objects is not None:
                add_objects(scene, frame)
    for (table, chain), rows in chains.items():
        keys = ["", *(row["token"] for row in rows), ""]
        for index, row in enumerate(rows):
            row.update(prev=keys[index], next=keys[index + 2])
        if table == "sample_annotation":
            ends = {"first_annotation_token": keys[1], "last_annotation_token": keys[-2]}
            tables["instance"][chain].update(nbr_annotations=len(rows), **ends)

    for folder in (version, "maps"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.zeros((8, 8), np.uint8)).save(root / "maps/empty.png")
    for name, rows in tables.items():
        (root / version / f"{name}.json").write_text(json.dumps(list(rows.values())))
    return root


def write_map(root, **layers):
    """The map expansion. Each layer is a list of lines or outlines [points, 2] in the world."""
    document = {name: [] for name in ("node", "line", "polygon", *LAYERS)}
    for layer, shapes in layers.items():
        for number, points in enumerate(shapes):
            nodes = [{"token": token(layer, number, i), "x": x, "y": y} for i, (x, y) in enumerate(points)]
            key, tokens = token(layer, number), [node["token"] for node in nodes]
            document["node"] += nodes
            if layer.endswith("divider"):
                document["line"].append({"token": key, "node_tokens": tokens})
                document[layer].append({"token": token(key), "line_token": key})
            else:
                document["polygon"].append({"token": key, "exterior_node_tokens": tokens, "holes": []})
                document[layer].append({"token": token(key), "polygon_token": key})
    (root / "maps/expansion").mkdir()
    (root / f"maps/expansion/{LOCATION}.json").write_text(json.dumps(document))

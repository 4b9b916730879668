"""The synthetic drive: its pictures, labels, poses and SD map tell one story."""

import numpy as np
import pytest

from edgeexport.calib_data import drive
from edgeexport.calib_data.painter import COLOURS
from edgeexport.data.frame import BOX_CLASSES
from edgeexport.data.shapes import clipped, moved
from edgeexport.errors import UserError
from tests.driving.toys import load

RAW = {"mean": [0], "std": [1]}


def colours_at(sample, points, matrix="lidar2img"):
    """For each point that a camera sees, its position and the colour of its pixel."""
    for picture, projection in zip(sample.inputs["images"], sample.inputs[matrix], strict=True):
        for index, (u, v, depth) in enumerate(moved(points, projection)):
            if depth > 1 and 0 <= u / depth < picture.shape[2] and 0 <= v / depth < picture.shape[1]:
                yield index, picture[:, int(v / depth), int(u / depth)]


def test_a_seed_fixes_everything_and_scenes_differ():
    first, again, other = (load(drive.Scene(3, n, 4).frame(2), lidar2img={}).inputs for n in (0, 0, 1))
    for name in first:
        np.testing.assert_array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other[name])
    assert np.abs(first["lidar2img"] - other["lidar2img"]).max() < 0.15 * np.abs(first["lidar2img"]).max()


@pytest.mark.parametrize(
    ("resize", "size"),
    [("bottom", (64, 176)), ("pad", (128, 160)), ("crop", (64, 176)), ("stretch", (96, 96))],
)
def test_boxes_project_onto_their_colours(resize, size):
    palette = np.array(list(COLOURS.values()), float)
    palette /= np.linalg.norm(palette, axis=1, keepdims=True)
    right = []
    for number in range(4):
        frame = drive.Scene(0, number, 4).frame(3)
        sample = load(
            frame, images={"shape": [6, 3, *size], "image": {"resize": resize, **RAW}}, lidar2img={}
        )
        for index, colour in colours_at(sample, frame.objects.boxes[:, :3]):
            right.append(
                list(COLOURS)[(palette @ colour).argmax()] == BOX_CLASSES[frame.objects.classes[index]]
            )
    assert len(right) > 30 and np.mean(right) > 0.85  # the rest is partly hidden


def test_dividers_project_onto_paint():
    bright = []
    for number in range(4):
        frame = drive.Scene(0, number, 4).frame(0)
        classes, lines = frame.map_labels("ego", 100)
        points = lines[classes == 0].reshape(-1, 3)
        sample = load(frame, images={"shape": [6, 3, 288, 512], "image": RAW}, ego2img={})
        near = points[np.linalg.norm(points, axis=1) < 12]
        bright += [colour.min() > 0.5 for _, colour in colours_at(sample, near, "ego2img")]
    assert len(bright) > 50 and np.mean(bright) > 0.75


def test_objects_move_with_their_velocity():
    scene = drive.Scene(0, 2, 10)
    before, after = scene.frame(4), scene.frame(5)
    _, old, new = np.intersect1d(before.objects.ids, after.objects.ids, return_indices=True)
    centres = before.objects.boxes[old, :3]
    centres[:, :2] += before.objects.boxes[old, 7:] * (after.timestamp - before.timestamp)
    motion = np.linalg.solve(after.ego_pose @ after.lidar2ego, before.ego_pose @ before.lidar2ego)
    assert len(old) > 3 and np.linalg.norm(motion[:2, 3]) > 1.5
    np.testing.assert_allclose(moved(centres, motion), after.objects.boxes[new, :3], atol=0.2)


def test_map_labels_fill_the_reach_of_each_frame():
    frame = drive.Scene(0, 1, 10).frame(5)
    for space, reach in (("ego", (30, 15)), ("lidar", (15, 30))):
        classes, lines = frame.map_labels(space, 20)
        assert set(classes) == {0, 1, 2}
        np.testing.assert_allclose(np.abs(lines[..., :2]).max((0, 1)), reach, atol=1e-6)
        np.testing.assert_allclose(lines[classes == 1, 0], lines[classes == 1, -1], atol=1e-9)


def test_the_sd_map_follows_the_road():
    raster = load(drive.Scene(0, 0, 4).frame(1), sd_map={"shape": [1, 50, 100]}).inputs["sd_map"][0]
    assert (raster.max(0) > 0.9).all() and raster[10:40, 50].max() == 1 and raster.mean() < 0.2


def test_clipping_splits_lines_and_closes_rings():
    pieces = clipped(np.array([[0.0, 0], [4, 0], [4, 1], [0, 1]]), (2, 2))
    assert [x.tolist() for x in pieces] == [[[0, 0], [2, 0]], [[2, 1], [0, 1]]]
    (ring,) = clipped(np.array([[1.0, 1], [3, 1], [3, 3], [1, 3], [1, 1]]), (2, 2), is_area=True)
    assert {tuple(x) for x in ring} == {(1, 1), (2, 1), (2, 2), (1, 2)} and (ring[0] == ring[-1]).all()


@pytest.mark.parametrize("name", ["drive:", "drive:0x4", "drive:2x999", "drive:2x3:x"])
def test_a_wrong_name_is_explained(name):
    with pytest.raises(UserError, match="SCENESxFRAMES"):
        drive.named_records(name)

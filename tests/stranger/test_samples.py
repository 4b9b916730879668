"""What people pass to `edgeexport.convert`."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import edgeexport
from edgeexport.pipeline.job import open_job

IMAGES = torch.randn(8, 3, 6, 5, generator=torch.Generator().manual_seed(0))
LABELLED = TensorDataset(IMAGES, torch.arange(8))


def inputs(samples, folder, **options):
    """What calibration would see."""
    job = open_job(nn.Conv2d(3, 4, 1), options)
    records = job.calibration_data(samples, folder / "samples", folder)
    return np.stack([feeds["input"] for feeds in job.settle(records[0]).feeds(records)])


KINDS = {
    "one tensor": lambda: IMAGES,
    "float64 arrays": lambda: list(IMAGES.double().numpy()),
    "generator": lambda: (x[None] for x in IMAGES),
    "tuples": lambda: [(x,) for x in IMAGES],
    "dicts": lambda: [{"input": x} for x in IMAGES],
    "dicts with another key and labels": lambda: [{"img": x, "label": 1, "path": "a"} for x in IMAGES],
    "data set": lambda: LABELLED,
    "loader": lambda: DataLoader(LABELLED),
    "loader with a short last batch": lambda: DataLoader(LABELLED, batch_size=3),
    "loader of detection targets": lambda: DataLoader(
        [(x, {"boxes": torch.ones(2, 4)}) for x in IMAGES],
        batch_size=2,
        collate_fn=lambda pairs: tuple(zip(*pairs, strict=True)),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_container_gives_the_same_samples(tmp_path, kind):
    np.testing.assert_array_equal(inputs(KINDS[kind](), tmp_path), IMAGES[:, None])


def test_a_loaders_batches_stay_whole_where_the_shape_asks_for_them(tmp_path):
    found = inputs(DataLoader(LABELLED, batch_size=3), tmp_path, shape=(3, 3, 6, 5))
    np.testing.assert_array_equal(found, IMAGES[:6].reshape(2, 3, 3, 6, 5))


def test_one_picture_is_not_three_samples(tmp_path):
    np.testing.assert_array_equal(inputs(IMAGES[0], tmp_path), IMAGES[:1, None])


def test_an_opened_picture_equals_its_file(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.arange(32, dtype=np.uint16).reshape(4, 8) * 2000).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as picture:
        np.testing.assert_array_equal(inputs([picture], tmp_path), inputs(tmp_path / "a.png", tmp_path))


def test_a_loader_converts_and_checks(tmp_path):
    torch.manual_seed(0)
    report = edgeexport.convert(nn.Conv2d(3, 4, 1), DataLoader(LABELLED, batch_size=3), tmp_path / "out")
    assert report.passed
    assert edgeexport.check(report, DataLoader(LABELLED, batch_size=5)).check.verdict.samples == 8


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Conv2d, {}, "found type. Build the model"),
        ({"weight": IMAGES}, {}, "found dict. Build the model"),
        (nn.ReLU(), {"shape": 640}, r"such as \(1, 3, 224, 224\); found 640"),
    ],
)
def test_wrong_arguments(tmp_path, model, options, message):
    with pytest.raises(edgeexport.UserError, match=message):
        edgeexport.convert(model, IMAGES, tmp_path / "out", **options)

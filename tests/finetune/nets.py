"""A small regression network that is trained in a second, and a stateful one."""

import functools

import numpy as np
import torch
from torch import nn

from edgeexport.data.files import write_arrays


class Locator(nn.Module):
    """Finds a blob in a noisy picture."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(256, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 2))

    def forward(self, x):
        return {"place": self.head(self.body(x).flatten(1))}


def blobs(count, seed=0):
    """Pictures [count, 1, 1, 16, 16] and their blobs' places [count, 1, 2], within +-1."""
    rng = np.random.default_rng(seed)
    places, axis = rng.uniform(-0.8, 0.8, (count, 2, 1, 1)), np.linspace(-1, 1, 16)
    pictures = np.exp(-((axis[:, None] - places[:, 0]) ** 2 + (axis - places[:, 1]) ** 2) / 0.05)
    pictures += rng.normal(0, 0.05, pictures.shape)
    return pictures[:, None, None].astype(np.float32), places.reshape(count, 1, 2).astype(np.float32)


@functools.cache
def locator():
    torch.manual_seed(0)
    model = Locator()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(150):
        x, places = (torch.from_numpy(array[:, 0]) for array in blobs(32, seed=1000 + step))
        optimizer.zero_grad()
        (model(x)["place"] - places).square().mean().backward()
        optimizer.step()
    return model.eval()


def write_blobs(folder, count, seed=0):
    for index, (x, place) in enumerate(zip(*blobs(count, seed), strict=True)):
        write_arrays(folder / f"{index}.npz", {"x": x, "label": place})
    return folder


def place_loss(outputs, sample):
    place = outputs["place"]
    return (place - torch.tensor(sample.extras["label"], device=place.device)).square().mean()

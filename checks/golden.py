"""Golden data: the results of the authors' own code on seeded weights. Each folder holds one model's."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

from edgeexport.graph import Arrays

# Absolute tolerances.
SCORES = 2e-4  # also confidences, and normalized points and boxes
FEATURES = 1e-3  # also class logits
METRES = 3e-3  # also box codes and anchors


def golden_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The state dict under the authors' keys: each tensor is stored, or drawn with its name as the seed."""
    overrides = golden_arrays(folder, "overrides")
    state = {}
    for key, entry in json.loads((folder / "manifest.json").read_text()).items():
        if entry.get("override"):
            array = overrides[key]
        else:
            random = np.random.RandomState(zlib.crc32(entry.get("same_as", key).encode()))
            noise = random.standard_normal(entry["shape"])
            array = np.asarray(entry["mean"] + entry["std"] * noise).astype(entry["dtype"])
        state[key] = torch.from_numpy(array)
    return state


def golden_arrays(folder: Path, name: str) -> Arrays:
    """The contents of `inputs`, `outputs` or `overrides`."""
    with np.load(folder / f"{name}.npz") as file:
        return dict(file)


def assert_matches(found: np.ndarray | torch.Tensor, expected: np.ndarray, tolerance: float = 0) -> None:
    array = found.detach().numpy() if isinstance(found, torch.Tensor) else found
    assert array.shape == expected.shape
    np.testing.assert_allclose(array, expected, rtol=0, atol=tolerance)

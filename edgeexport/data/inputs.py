"""The shapes and types of a model's inputs, settled from the recipe, the model and the data."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Port:
    """What a model says about one of its inputs. None stands for whatever it leaves open."""

    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    required: bool = True


def describe(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"

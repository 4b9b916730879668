"""What every kind of source model offers."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from edgeexport.data.inputs import Port
from edgeexport.errors import UserError, suggest
from edgeexport.graph import Arrays

TOLERANCE = 1e-3  # of an output's largest value; float32 kernels differ by about 1e-5


class Source(Protocol):
    description: str  # for "checked against ..."
    ports: dict[str, Port]  # what the model itself says about its inputs, in its order

    def capture(self, example: Arrays) -> ir.Model:
        """The static graph for inputs of the example's shapes and types."""

    def run(self, feeds: Arrays) -> Arrays:
        """The outputs of the model as the user gave it."""


def select_outputs(found: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """The position of each wanted output. Outputs without names of their own take the recipe's, in order."""
    if not wanted:
        return {name: index for index, name in enumerate(found)}
    unnamed = all(name.startswith("output") for name in found)
    if unnamed and len(wanted) == len(found) and not set(wanted) & set(found):
        return {name: index for index, name in enumerate(wanted)}
    for name in wanted:
        if name not in found:
            raise UserError(
                f"outputs.{name}: the model has no such output; it returns {', '.join(found)}."
                + suggest(name, found)
            )
    return {name: index for index, name in enumerate(found) if name in wanted}


def difference(expected: Arrays, found: Arrays) -> str | None:
    """How two float computations of one function differ, if by more than rounding."""
    for name, want in expected.items():
        got = found.get(name)
        if got is None or got.shape != want.shape:
            shape = "missing" if got is None else f"of shape {list(got.shape)}"
            return f"output '{name}' of shape {list(want.shape)} is {shape}"
        want, got = want.astype(np.float64), got.astype(np.float64)
        peak = np.abs(want[np.isfinite(want)]).max(initial=0)
        close = np.isclose(got, want, rtol=0, atol=TOLERANCE * peak + 1e-7, equal_nan=True)
        if not close.all():
            error = np.abs(got[~close] - want[~close]).max()
            return f"output '{name}' differs by {error:.3g} where its values reach {peak:.3g}"
    return None

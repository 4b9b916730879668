"""The source model's run over data, kept on disk: each frame's outputs, and the state it started from."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from edgeexport.capture.source import Source
from edgeexport.data.dataset import Loader
from edgeexport.data.files import read_arrays, write_arrays
from edgeexport.data.sample import Lazy, Record, Sample
from edgeexport.data.sequences import State, sequences_of
from edgeexport.errors import UserError
from edgeexport.graph import Arrays
from edgeexport.progress import track
from edgeexport.recipe import Recipe
from edgeexport.verify import Judge
from edgeexport.verify.check import Check
from edgeexport.verify.drift import add_drift

EXACT_SAMPLES = 4  # that are run once more, with the true geometry of their frame in place of the rig's

Backend = Callable[[Arrays], Arrays]


class Recording:
    """`records` are the given ones, each with the float model's state, so that each can be run alone."""

    def __init__(
        self, source: Source, records: Sequence[Record], loader: Loader, recipe: Recipe, folder: Path
    ) -> None:
        self._loader, self._recipe, self._folder = loader, recipe, folder
        self._positions = {record.name: index for index, record in enumerate(records)}
        self._places = [place for frames in sequences_of(records, recipe) for place in range(len(frames))]
        self._moved: list[int] = []
        self.records = list(records)
        state = State(recipe)
        for index, record in enumerate(track(records, f"Running {source.description}")):
            if self._places[index] and recipe.state:
                write_arrays(self._file("state", index), state.values)
                record = dataclasses.replace(record, state=functools.partial(self._read, "state", index))
            self.records[index], sample = record, loader.load(record)
            outputs = finite_outputs(source, sample)
            state.advance(sample.inputs, outputs)
            write_arrays(self._file("float", index), outputs)
            if sample.exact and len(self._moved) < EXACT_SAMPLES:
                write_arrays(self._file("exact", index), source.run(sample.inputs | sample.exact))
                self._moved.append(index)

    def outputs(self, sample: Sample) -> Arrays:
        return self._read("float", self._positions[sample.name])

    def run_free(self, backend: Backend) -> Iterator[tuple[Arrays, Arrays]]:
        """For every frame, the recorded outputs and those of `backend`, which runs on its own state."""
        state = State(self._recipe)
        for index, record in enumerate(track(self.records, "Running free")):
            inputs = self._loader.load(record).inputs | (state.values if self._places[index] else {})
            outputs = backend(self._loader.for_bundle(inputs))
            state.advance(inputs, outputs)
            yield self._read("float", index), outputs

    def extend(self, check: Check, judge: Judge, open_backend: Callable[[], Backend]) -> Check:
        """Add what single frames do not show: the drift of the state, and the price of a steady rig."""
        if self._recipe.state:
            for index, (_, outputs) in enumerate(self.run_free(open_backend())):
                write_arrays(self._file("free", index), outputs)
            pairs = Lazy(functools.partial(self._pair, "float", "free"), range(len(self.records)))
            verdict, drift = add_drift(check.verdict, judge, pairs, self._places)
            check = dataclasses.replace(check, verdict=verdict, drift=drift)
        if self._moved:
            effect = judge.compare((self._pair("exact", "float", i) for i in self._moved), intervals=False)
            figures = ", ".join(
                f"{f.name} {f.value:.1f} {f.unit}" for f in effect.figures if f.goal is not None
            )
            text = (
                "The rig inputs come from the mounting, which leaves out the motion between the sensors' "
                f"exposures. Against each frame's own matrices, the float model then has: {figures} "
                f"(on {effect.samples} of the frames)."
            )
            verdict = dataclasses.replace(check.verdict, notes=[*check.verdict.notes, text])
            check = dataclasses.replace(check, verdict=verdict)
        return check

    def _file(self, kind: str, index: int) -> Path:
        return self._folder / f"{kind}_{index}.npz"

    def _read(self, kind: str, index: int) -> Arrays:
        return dict(read_arrays(self._file(kind, index)))

    def _pair(self, reference: str, candidate: str, index: int) -> tuple[Arrays, Arrays]:
        return self._read(reference, index), self._read(candidate, index)


def leading_to(wanted: Sequence[Record], records: Sequence[Record], recipe: Recipe) -> list[Record]:
    """The `wanted` records, and the frames before them in their sequences."""
    names, found = {record.name for record in wanted}, []
    for frames in sequences_of(records, recipe):
        found += frames[: max((end for end, x in enumerate(frames, 1) if x.name in names), default=0)]
    return found


def finite_outputs(source: Source, sample: Sample) -> Arrays:
    outputs = source.run(sample.inputs)
    for name, array in outputs.items():
        if np.isnan(array).any():
            raise UserError(
                f"Output '{name}' of {source.description} holds NaN for the sample '{sample.name}', before "
                "any conversion. Check the weights, and that the data is preprocessed as in training."
            )
    return outputs

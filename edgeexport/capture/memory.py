"""Memory that a module keeps in its attributes, turned into inputs and outputs of one graph.

The first frames take other branches than the rest: a cache is still None, or a queue not yet full. Each such
phase is traced, and a frame counter selects among the results. Rewriting merges what the phases share.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edgeexport.capture import attributes
from edgeexport.capture.attributes import Attributes
from edgeexport.capture.source import MEMORY, NEXT, difference
from edgeexport.errors import UserError
from edgeexport.graph import Arrays, Backend

COUNTER = f"{MEMORY}frames"
MOST_PHASES = 8
REMEDY = (
    "Keep the memory in tensors of fixed shape, with torch.where for its branches, or make it an input and "
    "an output of `forward` and name both under the recipe's `state`."
)


class Memory:
    """`phases` holds the attributes at `paths` at the start and after each frame, until their form stays."""

    def __init__(self, phases: Sequence[Attributes], paths: Sequence[str]) -> None:
        self.phases, self.paths = phases, paths
        self.last = len(phases) - 1
        first, second = (attributes.with_tensors(x, map(torch.zeros_like, _tensors(x))) for x in phases[:2])
        # If the first frame differs from the second only in its numbers, one trace serves both.
        self.start = 0 if attributes.differing(first, second) else 1
        slots = (self._slots(phase, phases[phase]) for phase in range(1, len(phases)))
        self.initial = {name: torch.zeros_like(x).numpy() for found in slots for name, x in found.items()}
        self.initial[COUNTER] = np.zeros((), np.int64)

    def run(
        self, model: nn.Module, state: Mapping[str, Tensor], compute: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """The results of `compute`, which calls the model, and the next state. The model stays as it was."""
        untouched, frames = attributes.read(model), state[COUNTER]
        results: dict[str, Tensor] = {}
        try:
            for phase in reversed(range(self.start, self.last + 1)):
                attributes.write(model, attributes.copied(self._recalled(phase, state)), self.paths)
                found = compute()
                kept = self._slots(min(phase + 1, self.last), _only(attributes.read(model), self.paths))
                for name in self.initial:
                    found[NEXT + name] = kept[name] if name in kept else torch.zeros_like(state[name])
                results = (
                    {k: torch.where(frames == phase, x, results[k]) for k, x in found.items()}
                    if results
                    else found
                )
        finally:
            attributes.write(model, untouched, self.paths)
        return results | {NEXT + COUNTER: (frames + 1).clamp(max=self.last)}

    def _recalled(self, phase: int, state: Mapping[str, Tensor]) -> Attributes:
        if phase == 0:
            return self.phases[0]
        recalled = [state[name] for name in self._slots(phase, self.phases[phase])]
        if self.start:
            pairs = zip(_tensors(self.phases[0]), recalled, strict=True)
            recalled = [torch.where(state[COUNTER] == 0, first, later) for first, later in pairs]
        return attributes.with_tensors(self.phases[phase], recalled)

    def _slots(self, phase: int, values: Attributes) -> dict[str, Tensor]:
        """The tensors by input name. One that has yet to reach its final shape gets an input of its own."""
        final = {path: (x.shape, x.dtype) for path, x in attributes.tensors(self.phases[-1]).items()}
        return {
            MEMORY + (path if final.get(path) == (x.shape, x.dtype) else f"{path}.after_{phase}"): x
            for path, x in attributes.tensors(values).items()
        }


def find_memory(model: nn.Module, run: Backend, example: Arrays) -> Memory | None:
    """What `model` remembers, if its outputs depend on earlier calls of `run`. It is left as it was."""
    history = [attributes.copied(attributes.read(model))]
    paths: list[str] = []

    def advance() -> Arrays:
        outputs = run(_frame(example, len(history) - 1))
        now = attributes.read(model)
        paths.extend(path for path in attributes.differing(history[0], now) if path not in paths)
        history.append(attributes.copied(_only(now, paths)))
        return outputs

    def after(frames: int) -> Attributes:
        return _only(history[0] | history[frames], paths)

    def rewind(values: Attributes) -> None:
        attributes.write(model, attributes.copied(values), paths)

    expected = [advance()]
    if not paths:
        return None
    expected += [advance() for _ in range(MOST_PHASES)]
    final = _frame(example, MOST_PHASES)
    rewind(after(0))
    remembers = difference(expected[-1], run(final)) is not None

    def is_read(path: str) -> bool:
        rewind({key: value for key, value in after(MOST_PHASES).items() if key != path})
        try:
            return difference(expected[-1], run(final)) is not None
        except UserError:
            return True

    read = [path for path in paths if remembers and is_read(path)]
    rewind(after(0))
    if not read:  # caches, and results that are only put aside
        return None
    phases = [_only(after(frames), read) for frames in range(len(history))]
    while len(phases) > 2 and attributes.form(phases[-2]) == attributes.form(phases[-1]):
        phases.pop()
    if len(phases) == len(history):
        raise UserError(
            f"{_subject(read)}, and after {MOST_PHASES} frames that still changes shape. {REMEDY}"
        )
    return Memory(phases, read)


def verify_memory(model: nn.Module, memory: Memory, run: Backend, explicit: Backend, example: Arrays) -> None:
    """`explicit`, which takes and returns the state, must give what `run` gives frame after frame."""
    state = memory.initial
    for index in range(MOST_PHASES + 2):
        frame = _frame(example, index)
        found = explicit(frame | state)
        change = difference(run(frame), found)
        if change:
            raise UserError(
                f"{_subject(memory.paths)}, and not in tensors alone: in frame {index + 1}, {change}. "
                + REMEDY
            )
        state = {name: found[NEXT + name] for name in state}
    attributes.write(model, attributes.copied(memory.phases[0]), memory.paths)


def _frame(example: Arrays, index: int) -> Arrays:
    """A stand-in for the frame `index` places after the example. Lone float64 numbers are taken for times."""
    frame = dict(example)
    for name, array in example.items():
        if array.dtype == np.float64 and array.size == 1:
            frame[name] = np.asarray(array + 0.5 * index)
        elif array.dtype in (np.float32, np.uint8):
            frame[name] = np.asarray(array * 0.9**index, array.dtype)
    return frame


def _only(values: Attributes, paths: Sequence[str]) -> Attributes:
    return {path: values[path] for path in paths if path in values}


def _tensors(values: Attributes) -> list[Tensor]:
    return list(attributes.tensors(values).values())


def _subject(paths: Sequence[str]) -> str:
    return f"The model remembers earlier frames in {', '.join(repr(path) for path in paths)}"

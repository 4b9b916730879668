"""A module's tensor sizes without their values, so that a job too large is known before its first run."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from edgeexport.progress import quiet
from edgeexport.recipe import InputSpec

_MOST_SECONDS = 60
_KEPT = ("convolution", "addmm", "mm", "bmm", "baddbmm", "_softmax", "grid_sampler_2d")  # as KEPT_OPS


class _Tally(TorchDispatchMode):
    def __init__(self, pipe: int) -> None:
        super().__init__()
        self._pipe = pipe

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _KEPT:
            os.write(self._pipe, b"%d\n" % result.numel())
        return result


def result_sizes(call: Callable[..., object], inputs: Iterable[InputSpec]) -> list[int]:
    """The elements in each result of a matrix op, softmax or sampler, as far as `call` needs no values.

    It runs in a forked process, since a model's caches would otherwise keep the tensors without values.
    Only Linux comes here: elsewhere the memory limit is not known.
    """
    reader, writer = os.pipe()
    with quiet():
        child = os.fork()
        if not child:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_MOST_SECONDS)
                sys.stdout = sys.stderr
                with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
                    tensors = [torch.empty(x.shape or (), dtype=getattr(torch, x.dtype)) for x in inputs]
                    with _Tally(writer):
                        call(*tensors)
            finally:  # whatever stopped the model is either harmless, or reported by its real run
                os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as lines:
        sizes = [int(line) for line in lines]
    os.waitpid(child, 0)
    return sizes

"""The first pass over the data: what each matrix op reads, channel by channel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from edgeexport.graph import Arrays, Edge
from edgeexport.ops import Executor
from edgeexport.ops.executor import Compute
from edgeexport.progress import track
from edgeexport.quantize.channels import aligned
from edgeexport.quantize.groups import Groups
from edgeexport.quantize.workspace import Workspace

KEPT_SAMPLES = 12  # of each pass, whose float outputs are kept to confirm plans with


@dataclass
class ChannelRange:
    """Per-channel quantities of one operand."""

    low: Tensor
    high: Tensor
    mean: Tensor

    def shift(self, offset: Tensor) -> None:
        self.low, self.high, self.mean = self.low + offset, self.high + offset, self.mean + offset


def gather_statistics(
    work: Workspace, groups: Groups, feeds: Sequence[Arrays], device: str, generator: torch.Generator
) -> tuple[dict[Edge, ChannelRange], list[Arrays]]:
    """Fill in every layer's statistics. Returns the ranges of labelled operands, and the first outputs."""
    references: list[Arrays] = []
    ranges: dict[Edge, ChannelRange] = {}

    def observe(edge: Edge, x: Tensor) -> None:
        labels = aligned(groups.readers[edge], edge[0].inputs[edge[1]])
        low, high, mean = (_reduce(x, labels, how).cpu() for how in (torch.amin, torch.amax, torch.mean))
        seen = ranges.setdefault(edge, ChannelRange(low, high, torch.zeros_like(mean)))
        seen.low, seen.high, seen.mean = (
            seen.low.minimum(low),
            seen.high.maximum(high),
            seen.mean + mean / len(feeds),
        )

    def step(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Tensor]:
        for index, x in enumerate(inputs[:2]):
            if x is not None and (node, index) in groups.readers and groups.readers[node, index].any():
                observe((node, index), x)
        outputs = compute(inputs)
        if node in work.layers:
            work.layers[node].observe(inputs[0], outputs[0], generator)
        return outputs

    executor = Executor(work.graph, device)
    with torch.no_grad():
        for feed in track(feeds, "Gathering statistics"):
            outputs = executor.run(feed, step)
            if len(references) < KEPT_SAMPLES:
                references.append({name: x.cpu().numpy() for name, x in outputs.items()})
    for layer in work.layers.values():
        layer.finish()
    return ranges, references


def _reduce(x: Tensor, labels: Tensor, how: Callable[..., Tensor]) -> Tensor:
    axes = [axis for axis, size in enumerate(labels.shape) if size == 1]
    return how(x, axes, keepdim=True) if axes else x

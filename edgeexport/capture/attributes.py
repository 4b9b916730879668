"""The plain attributes and buffers of a model's modules, as snapshots that can be compared and put back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Attributes = dict[str, Any]
"""Values by dotted path: tensors, Python objects, and lists, tuples, deques and dicts of them."""

_BUILT_IN = frozenset(vars(nn.Module()))


def read(model: nn.Module) -> Attributes:
    return {
        f"{path}.{name}" if path else name: value
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if name not in _BUILT_IN
    }


def write(model: nn.Module, values: Attributes, paths: Iterable[str]) -> None:
    """Set the attributes at `paths`, and remove those that `values` lacks."""
    for path in paths:
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        home: Attributes = module._buffers if name in module._buffers else vars(module)
        if path in values:
            home[name] = values[path]
        else:
            home.pop(name, None)


def copied(values: Attributes) -> Attributes:
    """With containers and tensors of their own, which a later run cannot write to."""
    return pytree.tree_map_only(Tensor, lambda x: x if isinstance(x, nn.Parameter) else x.clone(), values)


def differing(before: Attributes, after: Attributes) -> list[str]:
    """The paths at which two snapshots differ."""

    def equal(a: object, b: object) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a is b or torch.equal(a, b)
        return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)

    def same(path: str) -> bool:
        (old, old_form), (new, new_form) = pytree.tree_flatten(before[path]), pytree.tree_flatten(after[path])
        return old_form == new_form and all(map(equal, old, new))

    return [path for path in before | after if path not in before or path not in after or not same(path)]


def form(values: Attributes) -> object:
    """What decides the branches and shapes of a run: the containers, the flags and the tensors' types."""
    leaves, containers = pytree.tree_flatten(dict(sorted(values.items())))
    kinds = [
        (x.shape, x.dtype) if isinstance(x, Tensor) else x if isinstance(x, bool | str) else type(x)
        for x in leaves
    ]
    return containers, kinds


def tensors(values: Attributes) -> dict[str, Tensor]:
    """Every tensor under its path, which goes on with its position if it lies in a container."""
    return {
        path if leaf is value else f"{path}.{index}": leaf
        for path, value in values.items()
        for index, leaf in enumerate(pytree.tree_leaves(value))
        if isinstance(leaf, Tensor)
    }


def with_tensors(values: Attributes, others: Iterable[Tensor]) -> Attributes:
    """The same attributes with other tensors, given in the order of `tensors`."""
    remaining = iter(others)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), values)

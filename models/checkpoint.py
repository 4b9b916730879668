"""Loading checkpoints whose parameters have other names than ours."""

import re
from collections.abc import Mapping

from torch import Tensor, nn


def accept_names(model: nn.Module, renames: Mapping[str, str | None]) -> None:
    """Make `load_state_dict` apply these regular-expression substitutions, in order, to every key.

    None drops the keys that match. The packed projection of `nn.MultiheadAttention` is split into the
    three of our `Attention`.
    """

    def rename(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for key in [key for key in state if key.startswith(prefix)]:
            entries = _renamed(key.removeprefix(prefix), state.pop(key), renames)
            state.update({prefix + name: tensor for name, tensor in entries.items()})

    model.register_load_state_dict_pre_hook(rename)


def _renamed(name: str, tensor: Tensor, renames: Mapping[str, str | None]) -> dict[str, Tensor]:
    for pattern, replacement in renames.items():
        if replacement is not None:
            name = re.sub(pattern, replacement, name)
        elif re.search(pattern, name):
            return {}
    owner, packed, kind = name.rpartition("in_proj_")
    if packed:
        return {f"{owner}{role}_proj.{kind}": x for role, x in zip("qkv", tensor.chunk(3), strict=False)}
    return {name: tensor}

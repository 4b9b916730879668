"""Loading checkpoints whose parameters have other names than ours."""

import re
from collections.abc import Mapping

from torch import Tensor, nn


def accept_names(model: nn.Module, renames: Mapping[str, str]) -> None:
    """Make `load_state_dict` apply these regular-expression substitutions, in order, to every key."""

    def rename(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for key in [key for key in state if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            state[prefix + name] = state.pop(key)

    model.register_load_state_dict_pre_hook(rename)

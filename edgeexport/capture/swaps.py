"""Stand-ins for modules that no static graph can hold."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from torch import nn

from edgeexport.capture.factory import make_module
from edgeexport.errors import UserError, suggest


def apply_swaps(
    model: nn.Module, swaps: Mapping[str, str], arguments: Mapping[str, Mapping[str, object]]
) -> Iterator[str]:
    """Change `model` one entry at a time, and describe each, so that the caller can verify it alone."""
    for pattern in arguments.keys() - swaps.keys():
        raise UserError(f"swap_args: '{pattern}' is no key of `swaps`.{suggest(pattern, swaps)}")
    for pattern, function in swaps.items():
        modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if path}
        swapped: list[str] = []
        for path, module in modules.items():
            matches = fnmatchcase(path, pattern) or type(module).__name__ == pattern
            if matches and not any(path.startswith(f"{outer}.") for outer in swapped):
                stand_in = make_module(function, module, **arguments.get(pattern, {}))
                stand_in.eval()
                model.set_submodule(path, stand_in)
                swapped.append(path)
        if not swapped:
            known = [*modules, *(type(module).__name__ for module in modules.values())]
            raise UserError(f"swaps: '{pattern}' matches no module path or class.{suggest(pattern, known)}")
        yield f"the swap of '{pattern}' (modules: {len(swapped)})"

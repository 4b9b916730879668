"""Functions that a recipe names as `file.py:function` or `package.module:function`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from edgeexport.capture.export import blame
from edgeexport.errors import UserError, suggest


def make_module(reference: str, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Call the function, which must return a module."""
    function = find_function(reference)
    try:
        result = function(*args, **kwargs)
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            f"{reference} fails: {blame(error)} A factory's arguments go under `args`."
        ) from error
    if not isinstance(result, nn.Module):
        raise UserError(f"{reference} must return a torch.nn.Module, but returned a {type(result).__name__}.")
    return result


def find_function(reference: str) -> Callable[..., object]:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"Expected file.py:function or package.module:function, found '{reference}'.")
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"The file {location} does not exist.")
    try:
        module = _run_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"Cannot import {location}: {blame(error)}") from error
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{location} has no function '{name}'.{suggest(name, functions)}")
    return function


def _run_file(path: Path) -> ModuleType:
    """Import a file as `python file.py` would see it: its neighbours can be imported, now or in `forward`."""
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    name = f"edgeexport_user_{path.stem}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

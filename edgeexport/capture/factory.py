"""Functions that a recipe names as `file.py:function` or `package.module:function`."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from edgeexport.capture.export import users_code
from edgeexport.errors import UserError, suggest

_searched: set[Path] = set()  # the folders that we have put on sys.path


def make_module(reference: str, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Call the function, which must return a module. A module that is built already stands for itself."""
    function = find_function(reference)
    if isinstance(function, nn.Module) and not args and not kwargs:
        return function
    remedy = "A factory's arguments go under `args`, as in --set args.NAME=VALUE."
    with users_code(f"{reference} fails:", remedy):
        result = function(*args, **kwargs)
    if not isinstance(result, nn.Module):
        raise UserError(
            f"{reference} must return a torch.nn.Module, but returned a {type(result).__name__}. "
            "Name a function that returns the model alone."
        )
    return result


def find_function(reference: str) -> Callable[..., object]:
    location, _, name = reference.rpartition(":")
    if not location or location.endswith(":"):
        raise UserError(f"Expected file.py:function or package.module:function, found '{reference}'.")
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"The file {location} does not exist. Check the path and the working directory.")
    with users_code(f"Cannot import {location}:", "Mend it, so that Python can import it."):
        if location.endswith(".py"):
            module = _run_file(Path(location).resolve(), Path(location).stat().st_mtime_ns)
        else:
            module = importlib.import_module(location)
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{location} has no function '{name}'.{suggest(name, functions)}")
    return function


def forget_files() -> None:
    """Each model starts from a new run of its file. Its swaps and its loss then share that run's classes."""
    _run_file.cache_clear()


@functools.cache
def _run_file(path: Path, _modified: int) -> ModuleType:
    """Import a file so that it finds its neighbours and the package around it, now or in `forward`."""
    is_relative = re.search(rb"^\s*from \.", path.read_bytes(), re.MULTILINE) is not None
    root = path.parent.parent if is_relative else path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    for folder in (root, path.parent):
        _search_first(folder)
    if is_relative:
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        sys.modules.pop(name, None)
        return importlib.import_module(name)
    taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    name = f"edgeexport_user_{path.stem}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    """Put `folder` ahead on the path, and forget its modules' namesakes beside earlier models."""
    for entry in folder.iterdir():
        name = entry.name.removesuffix(".py")
        known = vars(sys.modules[name]) if sys.modules.get(name) else {}
        places = [*known.get("__path__", ()), known.get("__file__") or ""]
        if any(Path(place).parent in _searched - {folder} for place in places):
            for key in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[key]
    if folder in _searched or str(folder) not in sys.path:
        _searched.add(folder)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]

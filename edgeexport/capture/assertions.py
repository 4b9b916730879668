"""Runtime assertions check a model's inputs and compute nothing, so they are left out of its graph."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from edgeexport.capture.static import is_user_code

_READS = {"__bool__", "__int__", "__float__", "item", "tolist", "equal", "allclose"}
_ASSERTING_OPS = ("aten._assert", "aten.sym_constrain_range", "aten._functional_assert")


class AssertionReplay(TorchFunctionMode):
    """Answers `assert x.min() > 0` and `if x.isnan().any(): raise ...` as a run on real data answered them.

    The tracer has no values with which to decide them. Branches that do more than raise are left alone:
    following one of them silently would freeze a decision that depends on the data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._answers: dict[tuple[object, int], object] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # the same values; `.data` would hide them from the tracer
        if func is torch._assert and torch.compiler.is_exporting():
            return None
        site = _assertion_site() if getattr(func, "__name__", "") in _READS else None
        if site in self._answers and torch.compiler.is_exporting():
            return self._answers[site]
        result = func(*args, **(kwargs or {}))
        if site is not None:
            self._answers[site] = result
        return result


def _assertion_site() -> tuple[object, int] | None:
    frame = inspect.currentframe()
    while frame is not None and not is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return None
    linecache.checkcache(file := frame.f_code.co_filename)  # it may be edited between two conversions
    if frame.f_lineno not in _assertion_lines("".join(linecache.getlines(file))):
        return None
    return frame.f_code, frame.f_lasti


@functools.lru_cache
def _assertion_lines(source: str) -> frozenset[int]:
    lines: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _always_raises(node.body)):
            lines.update(range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1))
    return frozenset(lines)


def _always_raises(body: list[ast.stmt]) -> bool:
    inner = (node for statement in body for node in ast.walk(statement))
    leaves = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inner)
    return isinstance(body[-1], ast.Raise) and not leaves


def drop_assertion_nodes(program: torch.export.ExportedProgram) -> None:
    """Remove what `torch._check` and its relatives trace to; ONNX has no counterpart."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                if node.op == "call_function" and str(node.target).startswith(_ASSERTING_OPS):
                    module.graph.erase_node(node)
            for node in reversed(module.graph.nodes):
                if node.op == "call_function" and not node.users and _is_pure(node.target):
                    module.graph.erase_node(node)
            module.recompile()


def _is_pure(target: object) -> bool:
    """Python's operators on traced numbers, and ATen ops that write to none of their arguments."""
    if isinstance(target, torch._ops.OpOverload):
        return not target._schema.is_mutable
    return getattr(target, "__module__", "") == "_operator"

"""One entry per op: torch kernel, quantization rule, integer kernel and work count."""

from edgeexport.ops.executor import Executor
from edgeexport.ops.op import Kind, Op
from edgeexport.ops.session import open_session
from edgeexport.ops.table import TABLE, lookup, operands

__all__ = ["TABLE", "Executor", "Kind", "Op", "lookup", "open_session", "operands"]

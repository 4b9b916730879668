"""Ranking, comparisons, logic and casts."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from edgeexport.ops.fixed import converter
from edgeexport.ops.op import Attrs, Kernel, Kind, Op, Site

TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BOOL: torch.bool,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
}


def top_k(attrs: Attrs, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of equal values the first wins, as ONNX requires and `torch.topk` does not promise."""
    axis = attrs.get("axis", -1)
    values, index = x.sort(dim=axis, descending=bool(attrs.get("largest", 1)), stable=True)
    return values.narrow(axis, 0, int(k)), index.narrow(axis, 0, int(k))


def ranked(site: Site) -> Kernel:
    convert = converter(site.formats[0], site.output)

    def run(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        values, index = top_k(site.attrs, x, k)
        return convert(values), index

    return run


def arg_best(find: Callable[..., Tensor], attrs: Attrs, x: Tensor) -> Tensor:
    axis, keep = attrs.get("axis", 0), bool(attrs.get("keepdims", 1))
    if attrs.get("select_last_index", 0):
        return x.shape[axis] - 1 - find(x.flip(axis), axis, keep)
    return find(x, axis, keep)


def rescaled(site: Site) -> Kernel:
    """Operands meet on one scale: each integer times its own, rounded to 24 significant bits."""

    def run(*inputs: Tensor) -> Tensor:
        reals = [site.formats[i].dequantize(x) if i in site.formats else x for i, x in enumerate(inputs)]
        result = site.op.kernel(site.attrs, *reals)
        assert isinstance(result, Tensor)
        return result if site.result is None else site.result.quantize(result.float())

    return run


def _test(function: Callable[..., Tensor]) -> Op:
    return Op(lambda attrs, *inputs: function(*inputs), Kind.SELECT, rescaled, reads=None)


OPS = {
    "And": _test(torch.logical_and),
    "ArgMax": Op(partial(arg_best, torch.argmax), Kind.SELECT, rescaled),
    "ArgMin": Op(partial(arg_best, torch.argmin), Kind.SELECT, rescaled),
    "Cast": Op(lambda attrs, x: x.to(TORCH_TYPES[ir.DataType(attrs["to"])]), Kind.ELEMENTWISE, rescaled),
    "Equal": _test(torch.eq),
    "Greater": _test(torch.gt),
    "GreaterOrEqual": _test(torch.ge),
    "IsNaN": _test(torch.isnan),
    "Less": _test(torch.lt),
    "LessOrEqual": _test(torch.le),
    "Not": _test(torch.logical_not),
    "Or": _test(torch.logical_or),
    "TopK": Op(top_k, Kind.SELECT, ranked, keeps_encoding=True),
    "Xor": _test(torch.logical_xor),
}

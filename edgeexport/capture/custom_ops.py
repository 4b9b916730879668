"""The custom ops of mmcv and mmdeploy as standard ones, so that stock ONNX Runtime runs the file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from edgeexport.errors import UserError
from edgeexport.graph import GUARD, Builder, attributes, operand, optional

OWN_DOMAIN = "edgeexport"
DOMAINS = ("mmcv", "mmdeploy", OWN_DOMAIN)
# PyTorch's numbering of grid_sample's options, which both libraries pass through.
MODES = ("linear", "nearest", "cubic")
PADDINGS = ("zeros", "border", "reflection")


class _Lowering:
    """Writes the nodes that replace one custom node. Sizes come from Shape nodes, as none is known yet."""

    def __init__(self, model: ir.Model, builder: Builder, node: ir.Node) -> None:
        self.model, self.builder, self.node = model, builder, node
        self.attrs = attributes(node)

    def op(self, op_type: str, *inputs: Any, **attrs: Any) -> ir.Value:
        arrays = [np.array(x, np.int64) if isinstance(x, int | list) else x for x in inputs]
        value = self.builder.insert(self.node, op_type, arrays, (), **attrs)
        value.shape = value.type = None
        return value

    def refuse(self, expected: str, found: str) -> UserError:
        return UserError(
            f"Node '{self.node.name}' ({self.node.domain}::{self.node.op_type}): expected {expected}, "
            f"found {found}. Export the model with the library's PyTorch version of this op."
        )

    def inputs(self, least: int, most: int) -> list[ir.Value | None]:
        if not least <= len(self.node.inputs) <= most:
            counts = " or ".join(map(str, range(least, most + 1)))
            raise self.refuse(f"{counts} inputs", str(len(self.node.inputs)))
        return [optional(self.node, index) for index in range(most)]

    def option(self, name: str, choices: tuple[str, ...]) -> str:
        index = self.attrs.get(name, 0)
        if index not in range(len(choices)):
            raise self.refuse(f"'{name}' between 0 and {len(choices) - 1}", str(index))
        return choices[index]

    def numbers(self, name: str, default: int) -> list[int]:
        """An attribute that is written as one number or as a list."""
        numbers = np.atleast_1d(self.attrs.get(name, default)).tolist()
        return numbers * 2 if len(numbers) == 1 else numbers


def _grid_sampler(to: _Lowering) -> ir.Value:
    return to.op(
        "GridSample",
        *to.inputs(2, 2),
        mode=to.option("interpolation_mode", MODES),
        padding_mode=to.option("padding_mode", PADDINGS),
        align_corners=int(to.attrs.get("align_corners", 0)),
    )


def _deform_conv(to: _Lowering) -> ir.Value:
    if to.node.op_type == "MMCVModulatedDeformConv2d":
        x, offset, mask, weight, bias = to.inputs(4, 5)
    else:
        (x, offset, weight, bias), mask = to.inputs(3, 4), None
    padding = to.numbers("padding", 0)  # (rows, columns), or mmdeploy's (top, bottom, left, right)
    return to.op(
        "DeformConv",
        *(x, weight, offset, bias, mask),
        pads=padding * 2 if len(padding) == 2 else padding[::2] + padding[1::2],
        strides=to.numbers("stride", 1),
        dilations=to.numbers("dilation", 1),
        group=to.attrs.get("groups", 1),
        offset_group=to.attrs.get("deform_groups", 1),
    )


def _roi_align(to: _Lowering) -> ir.Value:
    x, rois = to.inputs(2, 2)  # a row of rois is (image, x1, y1, x2, y2)
    if to.attrs.get("mode", "avg") != "avg":
        # ONNX takes the maximum of the four weighted taps, mmcv that of their sums.
        raise to.refuse("mode 'avg'", f"'{to.attrs['mode']}'")
    return to.op(
        "RoiAlign",
        x,
        to.op("Slice", rois, [1], [5], [1]),
        to.op("Cast", to.op("Gather", rois, 0, axis=1), to=ir.DataType.INT64),
        coordinate_transformation_mode="half_pixel" if to.attrs.get("aligned", 1) else "output_half_pixel",
        **{
            name: to.attrs[name]
            for name in ("output_height", "output_width", "sampling_ratio", "spatial_scale")
            if name in to.attrs
        },
    )


def _level_count(to: _Lowering) -> int | None:
    for position, axis in ((1, 0), (2, 0), (3, 3), (4, 3)):
        dims = operand(to.node, position).shape
        if dims is not None and len(dims) > axis and isinstance(count := dims[axis], int):
            return count
    return None


def _deformable_attention(to: _Lowering) -> ir.Value:
    """Values [B, tokens, heads, C], locations [B, Q, heads, levels, P, 2] in [0, 1] -> [B, Q, heads * C]."""
    value, sizes, _, locations, weights = to.inputs(5, 5)
    if _level_count(to) is None:
        ShapeInferencePass(strict_mode=False)(to.model)
    levels = _level_count(to)
    if levels is None:
        raise to.refuse("a fixed number of feature levels", "none in the shapes of its inputs")
    op = to.op
    sizes = op("Cast", sizes, to=ir.DataType.INT64)
    maps = op("Transpose", value, perm=[0, 2, 3, 1])
    grids = op("Sub", op("Mul", locations, np.array(2, np.float32)), np.array(1, np.float32))
    channels, queries = op("Shape", value, start=3), op("Shape", locations, start=1, end=2)
    grid_shape = op("Concat", [-1], queries, op("Shape", locations, start=4), axis=0)
    start: Any = [0]
    samples = []
    for level in range(levels):
        size = op("Gather", sizes, level)
        end = op("Add", start, op("ReduceProd", size))
        image = op("Reshape", op("Slice", maps, start, end, [3]), op("Concat", [-1], channels, size, axis=0))
        grid = op("Transpose", op("Gather", grids, level, axis=3), perm=[0, 2, 1, 3, 4])
        samples.append(op("GridSample", image, op("Reshape", grid, grid_shape)))
        start = end
    stacked = op("Concat", *samples, axis=3)  # [B * heads, C, Q, levels * P]
    weight_shape = op("Concat", [-1, 1], op("Shape", stacked, start=2), axis=0)
    weights = op("Reshape", op("Transpose", weights, perm=[0, 2, 1, 3, 4]), weight_shape)
    total = op("ReduceSum", op("Mul", stacked, weights), [3], keepdims=0)
    total = op("Reshape", total, op("Concat", op("Shape", value, end=1), [-1], queries, axis=0))
    return op("Transpose", total, perm=[0, 2, 1])


def _require(to: _Lowering) -> ir.Value:
    """ONNX has no assertion, but it defines an index out of range as an error."""
    zero = to.op("Gather", [0], to.op("Cast", to.op("Not", *to.inputs(1, 1)), to=ir.DataType.INT64))
    guard = zero.producer()
    assert guard is not None
    guard.name, guard.metadata_props[GUARD] = to.builder.name(to.attrs["name"]), to.attrs["message"]
    return zero


LOWERINGS: dict[str, Callable[[_Lowering], ir.Value]] = {
    "Require": _require,
    "grid_sampler": _grid_sampler,
    "MMCVDeformConv2d": _deform_conv,
    "MMCVModulatedDeformConv2d": _deform_conv,
    "MMCVMultiScaleDeformableAttention": _deformable_attention,
    "MMCVRoiAlign": _roi_align,
}


def lower_custom_ops(model: ir.Model) -> None:
    """Replace the known custom nodes of an opset 21 model in place. The new values lack shapes."""
    graph = model.graph
    builder = Builder(graph)
    for node in list(graph):
        if node.domain in DOMAINS and node.op_type in LOWERINGS:
            old, new = node.outputs[0], LOWERINGS[node.op_type](_Lowering(model, builder, node))
            new.name, new.type, new.shape = old.name, old.type, old.shape
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
            graph.remove(node, safe=True)
    for domain in set(DOMAINS) - {node.domain for node in graph}:
        graph.opset_imports.pop(domain, None)

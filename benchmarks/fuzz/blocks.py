"""The pieces of random networks. Each takes a tensor, adds a few nodes, and returns its result."""

import math

import numpy as np
import onnx_ir as ir

from benchmarks.fuzz.sketch import Sketch
from edgeexport.graph import shape, size
from edgeexport.ops import TABLE, Kind

Value = ir.Value
FUNCTIONS = sorted(name for name, op in TABLE.items() if op.kind is Kind.TABLE)
LARGEST = 6000  # elements of a tensor that is read further


def _activated(s: Sketch, x: Value) -> Value:
    name = s.pick("", "", "Relu", "Relu", "Relu", "Clip", "LeakyRelu", "Gelu", "HardSwish", "SiLU")
    if s.chance(0.15):
        s.tensors.append(x)
    if name == "SiLU":
        return s.op("Mul", x, s.op("Sigmoid", x))
    return clip(s, x) if name == "Clip" else s.op(name, x) if name else x


def _bias(s: Sketch, x: Value, count: int) -> list[Value]:
    return [s.weight(count, scale=s.magnitude(x) * s.pick(0.1, 0.3, 1))] if s.chance(0.8) else []


def _axis(s: Sketch, x: Value) -> int:
    return s.below(len(shape(x))) - s.pick(0, len(shape(x)))


def conv(s: Sketch, x: Value) -> Value:
    x = s.at_rank(x, s.pick(*[4] * 8, 3, 5))
    channels, *sides = shape(x)[1:]
    group = s.pick(1, 1, 1, channels, 2 - channels % 2)
    filters = s.pick(channels, channels, group * (1 + s.below(9 if group == 1 else 2)))
    kernel, dilation = [s.pick(1, 3, 3, min(n, 2)) for n in sides], s.pick(1, 1, 1, 2)
    pads = [dilation * (k // 2) for k in kernel] * 2
    pads[-1] += s.chance(0.15)
    attrs = {"strides": [s.pick(1, 1, 1, 2)] * len(sides), "dilations": [dilation] * len(sides)}
    weights = s.weight(
        filters, channels // group, *kernel, scale=(channels / group * math.prod(kernel)) ** -0.5
    )
    y = s.op("Conv", x, weights, *_bias(s, x, filters), pads=pads, group=group, **attrs)
    return _activated(s, _batch_norm(s, y) if s.chance(0.15) else y)


def conv_transpose(s: Sketch, x: Value) -> Value:
    x = s.at_rank(x, 4)
    channels, kernel, filters = shape(x)[1], s.pick(2, 3), s.pick(1, 3, 4)
    group = s.pick(1, 1, 2 - channels % 2)
    weights = s.weight(channels, filters, kernel, kernel, scale=channels**-0.5)
    attrs = {"strides": [s.pick(1, 2)] * 2, "pads": [kernel - 2] * 4, "group": group}
    return _activated(s, s.op("ConvTranspose", x, weights, *_bias(s, x, filters * group), **attrs))


def _project(s: Sketch, x: Value, features: int) -> Value:
    depth = shape(x)[-1]
    y = s.op("MatMul", x, s.weight(depth, features, scale=depth**-0.5))
    return s.op("Add", y, *bias) if (bias := _bias(s, x, features)) else y


def linear(s: Sketch, x: Value) -> Value:
    features = s.pick(shape(x)[-1], shape(x)[-1], 1, 4, 7, 16, 33)
    if s.chance(0.6):
        return _activated(s, _project(s, x, features))
    x, across, turned = s.at_rank(x, 2), int(s.chance(0.15)), s.pick(0, 1)
    depth = shape(x)[1 - across]
    weights = s.weight(*((features, depth) if turned else (depth, features)), scale=depth**-0.5)
    attrs = {
        "transA": across,
        "transB": turned,
        "alpha": s.pick(1.0, 1.0, -0.5),
        "beta": s.pick(1.0, 1.0, 2.0),
    }
    return _activated(s, s.op("Gemm", x, weights, *_bias(s, x, features), **attrs))


def attention(s: Sketch, x: Value) -> Value:
    x, heads, width = s.at_rank(s.unit(x), 3), s.pick(1, 2), s.pick(1, 3, 4)
    batch, tokens, _ = shape(x)
    if tokens > 40:
        return linear(s, x)

    def head() -> Value:
        split = s.op("Reshape", _project(s, x, heads * width), [batch, tokens, heads, width])
        return s.op("Transpose", split, perm=[0, 2, 1, 3])

    keys = head()
    queries = keys if s.chance(0.15) else s.weight(heads, tokens, width) if s.chance(0.15) else head()
    logits = s.op("MatMul", queries, s.op("Transpose", keys, perm=[0, 1, 3, 2]))
    logits = s.op("Mul", logits, width**-0.5)
    if s.chance(0.3):
        mask = np.triu(np.full((tokens, tokens), s.pick(-100, -1e9, -np.inf), np.float32), 1)
        logits = s.op("Add", logits, mask)
    weights = s.op("Softmax", logits, axis=s.pick(-1, -1, 3, 2))
    s.tensors += [tensor for tensor in (keys, weights) if s.chance(0.15)]
    mixed = s.op("Transpose", s.op("MatMul", weights, keys if s.chance(0.2) else head()), perm=[0, 2, 1, 3])
    return _project(s, s.op("Reshape", mixed, [batch, tokens, -1]), shape(x)[-1])


def product(s: Sketch, x: Value) -> Value:
    x = s.at_rank(x, s.pick(2, 3, 4))
    *stack, rows, depth = shape(x)
    if rows < 40 and s.chance(0.5):
        other = s.op("Add", x, s.partner(x)) if s.chance(0.5) else x
        return s.op(
            "MatMul", x, s.op("Transpose", other, perm=[*range(len(stack)), len(stack) + 1, len(stack)])
        )
    if s.chance(0.5):
        return s.op("MatMul", s.weight(s.pick(1, 5), rows, scale=rows**-0.5), x)
    return s.op("MatMul", x, s.weight(*s.pick((depth,), (*stack, depth, 3)), scale=depth**-0.5))


def _positive(s: Sketch, x: Value) -> Value:
    return s.op("Add", s.op("Abs", x), s.magnitude(x) / 2)


def function(s: Sketch, x: Value) -> Value:
    name, x = s.pick(*FUNCTIONS), s.unit(x)
    if name == "Pow":
        return s.op(name, _positive(s, x), s.pick(0.5, -1.0, 1.5)) if s.chance(0.5) else s.op(name, x, 2.0)
    if name in ("Acos", "Asin", "Tan", "Exp"):
        x = s.op("Mul", s.op("Tanh", x), 0.9)
    return s.op(name, _positive(s, x) if name in ("Log", "Sqrt", "Reciprocal") else x)


def clip(s: Sketch, x: Value) -> Value:
    bounds = s.pick((0, 2), (0, 0.5), (-1, 1), (None, 0.7), (-0.3, None), (0.2, 2), (0.1, None), (-2, -0.1))
    return s.op("Clip", x, *(bound and bound * s.magnitude(x) for bound in bounds))


def arithmetic(s: Sketch, x: Value) -> Value:
    name = s.pick("Add", "Add", "Add", "Sub", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Sum", "PRelu")
    if name == "PRelu":
        return s.op(name, x, s.weight(*s.pick((1,), shape(x)[-1:]), scale=0.3))
    other = s.partner(x)
    if name == "Div":
        return s.op(name, x, _positive(s, other))
    y = s.op(name, *s.pick((x, other), (other, x)), *([s.partner(x)] if name == "Sum" else []))
    return s.op("Relu", y) if s.chance(0.3) else y


def rescale(s: Sketch, x: Value) -> Value:
    return s.op("Mul", x, s.pick(1e-6, 1e-3, -1.0, 1e3, 1e6) / s.magnitude(x))


def _batch_norm(s: Sketch, x: Value) -> Value:
    channels, spread = shape(x)[1], s.magnitude(x)
    variance = np.square(spread * (1 + np.abs(s.normal(channels))))
    parameters = s.weight(channels), s.weight(channels), s.normal(channels) * spread / 2, variance
    return s.op("BatchNormalization", x, *parameters)


def normalize(s: Sketch, x: Value) -> Value:
    name = s.pick("Layer", "Layer", "Layer", "Softmax", "LogSoftmax", "Instance", "Group", "Batch", "L2")
    if "Softmax" in name:
        return s.op(name, s.unit(x), axis=_axis(s, x))
    if name == "L2":
        return s.op("Div", x, s.op("Add", s.op("ReduceL2", x, [-1]), s.magnitude(x) / 10))
    if name == "Layer":
        dims = shape(x)[-s.pick(1, 1, 1, 2) :]
        parameters = [s.weight(*dims) for _ in range(s.pick(1, 2, 2))]
        return _activated(s, s.op("LayerNormalization", x, *parameters, axis=-len(dims)))
    x = s.at_rank(x, s.pick(3, 4))
    channels, *sides = shape(x)[1:]
    if name == "Batch" or math.prod(sides) < 4:
        return _batch_norm(s, x)
    attrs = {"num_groups": 2 - channels % 2} if name == "Group" else {}
    return s.op(f"{name}Normalization", x, s.weight(channels), s.weight(channels), **attrs)


def reduce(s: Sketch, x: Value) -> Value:
    name = s.pick("Mean", "Mean", "Sum", "Max", "Min", "L2", "LogSumExp", "CumSum")
    if name == "CumSum":
        return s.op(name, x, np.array(_axis(s, x)))
    x = s.unit(x) if name == "LogSumExp" else x
    return s.op(f"Reduce{name}", x, [_axis(s, x)], keepdims=s.pick(0, 1))


def pool(s: Sketch, x: Value) -> Value:
    x, name = s.at_rank(x, 4), s.pick("Max", "Max", "Average", "Average", "GlobalAverage", "GlobalMax")
    if "Global" in name:
        pooled = s.op(f"{name}Pool", x)
        return s.op("Mul", x, s.op("Sigmoid", s.unit(pooled))) if s.chance(0.5) else pooled
    attrs = {"count_include_pad": s.pick(0, 1)} if name == "Average" else {}
    return s.op(f"{name}Pool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[s.pick(1, 2)] * 2, **attrs)


def sample(s: Sketch, x: Value) -> Value:
    x, mode = s.at_rank(x, 4), s.pick("linear", "linear", "nearest")
    batch, channels, height, width = shape(x)
    if s.chance(0.5):
        how = s.pick("half_pixel", "align_corners", "asymmetric")
        sizes = [batch, channels, height * 2, width + 2]
        return s.op("Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=how)
    grid: Value | np.ndarray = s.normal(batch, 3, 5, 2) * 0.7
    if s.chance(0.5):
        grid = s.op("Tanh", _project(s, s.unit(x), 2))
    return s.op(
        "GridSample", x, grid, mode=mode, padding_mode=s.pick("zeros", "border"), align_corners=s.below(2)
    )


def move(s: Sketch, x: Value) -> Value:
    dims, axis = shape(x), _axis(s, x)
    length, rank = dims[axis], len(dims)
    match s.below(12):
        case 0 | 1:
            return s.op("Transpose", x, perm=s.random.permutation(rank).tolist())
        case 2:
            return s.at_rank(x, 1 + s.below(6))
        case 3:
            start, end, step = s.pick((length // 2, length, 1), (0, length, 2), (-1, -length - 1, -1))
            return s.op("Slice", x, [start], [end], [axis], [step])
        case 4 if length > 1:
            first, second = s.ops("Split", 2, [x, [length // 2, length - length // 2]], {"axis": axis})
            s.tensors.append(first)
            return second
        case 5:
            pads, mode = [0] * 2 * rank, s.pick("constant", "constant", "edge", "reflect", "wrap")
            pads[axis % rank], pads[axis % rank + rank] = s.below(min(length, 3)), s.below(min(length, 3))
            fill = s.pick([], [s.magnitude(x) * s.pick(-4, 0.5, 4)]) if mode == "constant" else []
            return s.op("Pad", x, pads, *fill, mode=mode)
        case 6:
            return s.op(
                "Gather", x, np.array(s.random.integers(-length, length, s.pick((), (3,)))), axis=axis
            )
        case 7:
            return s.op("Tile", x, [1 + (index == axis % rank) for index in range(rank)])
        case 8:
            return s.op("Expand", s.op("Unsqueeze", x, [0]), [2, *dims])
        case 9 if rank == 4 and dims[1] % 4 == 0:
            return s.op("DepthToSpace", x, blocksize=2, mode=s.pick("DCR", "CRD"))
        case 10 if rank == 4 and dims[2] % 2 == dims[3] % 2 == 0:
            return s.op("SpaceToDepth", x, blocksize=2)
    return s.op("Flatten", x, axis=axis)


def concat(s: Sketch, x: Value) -> Value:
    axis = s.below(len(shape(x)))

    def across(y: Value) -> tuple[int, ...]:
        return (len(shape(y)), *shape(y)[:axis], *shape(y)[axis + 1 :])

    parts = [y for y in s.tensors if across(y) == across(x)] + [s.weight(*shape(x), scale=s.magnitude(x))]
    return s.op("Concat", x, *(s.pick(*parts) for _ in range(s.pick(1, 1, 2))), axis=axis)


def select(s: Sketch, x: Value) -> Value:
    match s.below(6):
        case 0:
            mask = s.op(s.pick("Greater", "LessOrEqual"), x, s.partner(x))
            s.extras += [mask] * s.chance(0.3)
            return s.op("Where", mask, x, s.partner(x))
        case 1:
            return s.op("Mul", x, s.op("Cast", s.op("Not", s.op("Less", x, 0.0)), to=1))
        case 2:
            best, index = s.ops("TopK", 2, [x, [min(shape(x)[-1], 3)]], {})
            s.extras += [index] * s.chance(0.3)
            return best if s.chance(0.5) else s.op("GatherElements", x, index, axis=-1)
        case 3:
            s.extras.append(s.op(s.pick("ArgMax", "ArgMin"), x, axis=_axis(s, x), keepdims=s.below(2)))
            return x
        case 4:
            return s.op("Where", s.normal(*shape(x)[-1:]) > 0, x, s.partner(x))
    row = s.op("GatherND", x, np.array([[shape(x)[0] - 1]]))
    return s.op("ScatterND", x, np.array([[0]]), s.op("Neg", row), reduction=s.pick("none", "add"))


def host(s: Sketch, x: Value) -> Value:
    """Ops outside the table, or without an integer kernel."""
    name = s.pick("Asinh", "Trilu", "Einsum", "LpNormalization", "ThresholdedRelu")
    if name == "Einsum":
        x = s.at_rank(x, 3)
        return s.op(name, x, s.weight(shape(x)[1], 4), equation="abc,bd->adc")
    return s.op(name, s.at_rank(s.unit(x), max(len(shape(x)), 2)))


BLOCKS = [
    *[conv] * 7,
    *[linear, arithmetic] * 5,
    *[move] * 4,
    *[normalize, function, pool, concat] * 2,
    *(conv_transpose, attention, product, clip, rescale, reduce, sample, select, host),
]


def random_graph(s: Sketch) -> ir.Model:
    for _ in range(s.pick(1, 1, 2)):
        dims = s.pick((s.pick(1, 1, 2), s.pick(1, 3, 4, 8), s.pick(5, 6), s.pick(4, 7)), (1, 9, 12), (5, 8))
        s.tensors.append(s.input(*dims))
    for _ in range(1 + s.below(10)):
        x = s.tensors[-1] if s.chance(0.75) else s.pick(*s.tensors)
        y = s.pick(*BLOCKS)(s, x)
        if shape(y) == shape(x) and s.chance(0.25):
            y = s.op("Add", y, x)
        if shape(y) and size(y) <= LARGEST and 1e-9 < s.magnitude(y) < 1e9:
            s.tensors.append(y)
        else:
            s.extras.append(y)
    outputs = [x for x in s.tensors if not x.uses() or s.chance(0.08)]
    outputs += [s.tensors[-1], *s.extras, *([s.weight(2, 3)] if s.chance(0.05) else [])]
    return s.net.finish(*dict.fromkeys(outputs))

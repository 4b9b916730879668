"""One or more small nodes for every op that has an integer kernel."""

import numpy as np

from edgeexport.ops import TABLE, Kind
from tests.ops.graphs import noise, single

X, Y, ROWS = noise(1, 8, 6, 7), noise(1, 8, 6, 7, seed=1), noise(10, 24)
GAMMA, BETA, POSITIVE = 1 + noise(8) / 4, noise(8, seed=1), np.abs(X) + 0.2
GRID = np.clip(noise(1, 5, 4, 2) * 0.7, -1.3, 1.3)
SCALES = np.float32([1, 1, 2, 2])
INDEX = np.argsort(noise(10, 24, seed=2))[:, :5]
_DOMAINS = {
    "Acos": X / 5,
    "Asin": X / 5,
    "Tan": X / 3,
    "Log": POSITIVE,
    "Sqrt": POSITIVE,
    "Reciprocal": POSITIVE,
}


def _case(op, *inputs, **options):
    return op, inputs, options


CASES = {
    **{name: _case(name, _DOMAINS.get(name, X)) for name, op in TABLE.items() if op.kind is Kind.TABLE},
    "Pow": _case("Pow", X, np.float32(2)),
    **{name: _case(name, X, Y, computed=2) for name in ("Add", "Sub", "Mul", "Min", "Max", "Sum")},
    **{
        name: _case(name, X, Y, computed=2)
        for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    },
    **{name: _case(name, X > 0, Y > 0, computed=2) for name in ("And", "Or", "Xor")},
    **{
        name: _case(name, X) for name in ("Relu", "Identity", "Flatten", "Transpose", "Softmax", "LogSoftmax")
    },
    **{name: _case(name, X) for name in ("GlobalAveragePool", "GlobalMaxPool", "IsNaN")},
    **{f"Reduce{name}": _case(f"Reduce{name}", X, [3]) for name in ("Sum", "Mean", "Max", "Min", "L2")},
    "Not": _case("Not", X > 0),
    "Add-constant": _case("Add", X, noise(8, 1, 1)),
    "Mul-constant": _case("Mul", X, np.float32(-0.3)),
    "Div": _case("Div", X, POSITIVE[..., ::-1].copy() + 1, computed=2),
    "PRelu": _case("PRelu", X, noise(8, 1, 1) / 4),
    "Clip": _case("Clip", X, np.float32(-0.5), np.float32(1)),
    "Where": _case("Where", X > 0.3, X, 2 * Y, computed=3),
    "Cast": _case("Cast", X > 0, to=1),
    "Cast-to-integer": _case("Cast", 3 * X, to=6),
    "Conv": _case("Conv", X, noise(16, 8, 3, 3), noise(16), pads=[1, 1, 1, 1]),
    "Conv-pointwise": _case("Conv", X, noise(16, 8, 1, 1)),
    "Conv-strided": _case("Conv", X, noise(4, 8, 3, 2), noise(4), pads=[2, 0, 1, 1], strides=[2, 2]),
    "Conv-dilated": _case("Conv", X, noise(4, 8, 3, 3), noise(4), pads=[2, 2, 2, 2], dilations=[2, 2]),
    "Conv-grouped": _case("Conv", X, noise(6, 4, 3, 3), noise(6), group=2),
    "Conv-depthwise": _case("Conv", X, noise(8, 1, 3, 3), noise(8), group=8, pads=[1, 1, 1, 1]),
    "Conv-1d": _case("Conv", X[0], noise(4, 6, 3), noise(4), pads=[1, 1]),
    "ConvTranspose": _case(
        "ConvTranspose", X, noise(8, 4, 4, 4), noise(4), strides=[2, 2], pads=[1, 1, 1, 1]
    ),
    "Gemm": _case("Gemm", ROWS, noise(16, 24), noise(16), transB=1),
    "Gemm-one-row": _case("Gemm", ROWS[:1], noise(24, 16), noise(16)),
    "MatMul": _case("MatMul", X, noise(1, 8, 7, 5), computed=2),
    "MatMul-weights": _case("MatMul", X, noise(7, 5)),
    "Softmax-channels": _case("Softmax", X, axis=1),
    "LayerNormalization": _case("LayerNormalization", ROWS[None], 1 + noise(24) / 4, noise(24, seed=1)),
    "InstanceNormalization": _case("InstanceNormalization", X, GAMMA, BETA),
    "GroupNormalization": _case("GroupNormalization", X, GAMMA, BETA, num_groups=2),
    "BatchNormalization": _case("BatchNormalization", X, GAMMA, BETA, noise(8, seed=2), GAMMA**2),
    "MaxPool": _case("MaxPool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    "AveragePool": _case("AveragePool", X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    "CumSum": _case("CumSum", X, 3),
    "Resize": _case("Resize", X, None, SCALES, mode="linear"),
    "Resize-nearest": _case(
        "Resize", X, None, SCALES, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "Resize-cubic": _case("Resize", X, None, SCALES, mode="cubic"),
    "GridSample": _case("GridSample", X, GRID, computed=2),
    "GridSample-border": _case("GridSample", X, GRID, computed=2, padding_mode="border", align_corners=1),
    "GridSample-nearest": _case("GridSample", X, GRID, computed=2, mode="nearest"),
    "Concat": _case("Concat", X, 2 * Y, computed=2, axis=1),
    "Reshape": _case("Reshape", X, [8, 42]),
    "Squeeze": _case("Squeeze", X, [0]),
    "Unsqueeze": _case("Unsqueeze", ROWS, [0]),
    "Expand": _case("Expand", X, [2, 8, 6, 7]),
    "Tile": _case("Tile", X, [1, 1, 2, 1]),
    "Slice": _case("Slice", X, [1], [6], [3], [2]),
    "Split": _case("Split", X, [3, 5], results=2, axis=1),
    "Pad": _case("Pad", X, [0, 0, 1, 1, 0, 0, 1, 2]),
    "Pad-constant": _case("Pad", X, [0, 0, 1, 1, 0, 0, 1, 2], np.float32(-1.5)),
    "Pad-reflect": _case("Pad", X, [0, 0, 1, 1, 0, 0, 1, 2], mode="reflect"),
    "DepthToSpace": _case("DepthToSpace", X, blocksize=2),
    "SpaceToDepth": _case("SpaceToDepth", X[..., :6].copy(), blocksize=2),
    "Gather": _case("Gather", ROWS, [3, 1, 7]),
    "GatherElements": _case("GatherElements", ROWS, INDEX, axis=1),
    "GatherND": _case("GatherND", ROWS, [[1], [4]]),
    "ScatterElements": _case("ScatterElements", ROWS, INDEX, noise(10, 5), computed=3, axis=1),
    "ScatterND": _case("ScatterND", ROWS, [[1], [4]], noise(2, 24), computed=3),
    "ScatterND-add": _case("ScatterND", ROWS, [[1], [4], [1]], noise(3, 24), computed=3, reduction="add"),
    "TopK": _case("TopK", ROWS, [3], results=2),
    "ArgMax": _case("ArgMax", X, axis=1),
    "ArgMin": _case("ArgMin", X, axis=1),
}


def case(name):
    op, inputs, options = CASES[name]
    return single(op, inputs, **options)

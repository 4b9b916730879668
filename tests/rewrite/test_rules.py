"""Each general rule four ways: it fires, keeps the numbers, leaves a fixed point, and refuses a near miss."""

import numpy as np
import onnx_ir as ir
import pytest

from edgeexport.rewrite import (
    activations,
    affine,
    alignment,
    arithmetic,
    attention,
    branches,
    broadcasts,
    einsum,
    folding,
    layers,
    lowering,
    masks,
    norms,
    ranks,
    slices,
    views,
)
from tests.rewrite.helpers import assert_fires, assert_refuses, build, ops, rewritten, weights, without

MAP, TOKENS, HEADS = (1, 4, 6, 6), (1, 5, 8), (1, 2, 5, 5)
FLOAT, HALF, DOUBLE = (int(t) for t in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE))
CAUSAL = np.triu(np.ones((5, 5), bool), 1)


def conv(b, x, pad=1, **attrs):
    return b.Conv(x, weights(4, 4, 3, 3), weights(4), pads=[pad] * 4, **attrs)


def linear(b, x, n=8, seed=0):
    return b.Add(b.MatMul(x, weights(x.shape[-1], n, seed=seed)), weights(n, seed=seed))


def batch_norm(b, x):
    return b.BatchNormalization(x, weights(4), weights(4, seed=1), weights(4, seed=2), weights(4) ** 2 + 0.1)


def scores(b, q, k):
    return b.MatMul(q, b.Transpose(k, perm=[0, 2, 1]))


def guarded(b, x):
    p = b.Softmax(x)
    return b.Where(b.IsNaN(p), 0.0, p)


def gelu(b, x, root=2**0.5):
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, root)), 1.0)), 0.5)


def layer_norm(b, x, mean_axis=-1):
    centered = b.Sub(x, b.ReduceMean(x, [mean_axis]))
    return b.Div(centered, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centered, 2.0), [-1]), 1e-5)))


def packed(b, x, overlap=0):
    qkv = linear(b, x, 16)
    return scores(b, b.Slice(qkv, [0], [8 + overlap], [2]), b.Slice(qkv, [8 - overlap], [16], [2]))


def mixed_head(b, x, gain):
    both = b.MatMul(x, weights(8, 4) * np.float32([1, 1, gain, gain]))
    return b.Sigmoid(b.Slice(both, [0], [2], [2])), b.Slice(both, [2], [4], [2])


def attend(b, x, axis=-1):
    return b.MatMul(b.Softmax(scores(b, x, x), axis=axis), x)


def branch(b, x, condition):
    arms = {}
    for name, op in (("then_branch", "Relu"), ("else_branch", "Tanh")):
        node = ir.node(op, [x], outputs=[ir.val(name, x.dtype, x.shape)])
        arms[name] = ir.Graph([], node.outputs, nodes=[node], name=name)
    return b.If(condition, **arms)


def case(rule, x, hit, expected, miss, reason=None, **options):
    return pytest.param(rule, x, hit, expected, miss, reason, options, id=rule.name)


CASES = [
    case(
        folding.drop_identity, TOKENS, lambda b, x: b.Relu(b.Dropout(x)), "Relu", lambda b, x: b.Identity(x)
    ),
    case(
        folding.fold_constants,
        TOKENS,
        lambda b, x: b.Add(x, b.Cast(b.Gather(b.Shape(x), 1), to=FLOAT)),
        "Add",
        lambda b, x: b.Concat(x, b.Tile(weights(1, 1, 8), [1, 40_000, 1]), axis=1),
        "inflate the file",
    ),
    case(
        folding.inline_branch,
        TOKENS,
        lambda b, x: branch(b, x, b.Equal(b.Size(x), 40)),
        "Relu",
        lambda b, x: b.Neg(branch(b, x, b.Less(b.ReduceSum(x), 0.0))),
        "depends on the data",
    ),
    case(
        folding.unpack_sequence,
        TOKENS,
        lambda b, x: b.SequenceAt(b.SplitToSequence(x, 2, axis=2), -1),
        "Slice",
        lambda b, x: b.Slice(x, [2], [5], [1]),
    ),
    case(
        folding.merge_duplicates,
        TOKENS,
        lambda b, x: b.Add(b.Elu(x, alpha=0.5), b.Elu(x, alpha=0.5)),
        "Elu Add",
        lambda b, x: b.Add(b.Elu(x, alpha=0.5), b.Elu(x, alpha=0.6)),
    ),
    case(
        views.static_view,
        TOKENS,
        lambda b, x: b.Flatten(b.Transpose(b.Unsqueeze(x, [0]), perm=[2, 0, 1, 3])),
        "Reshape",
        lambda b, x: b.Transpose(x, perm=[0, 2, 1]),
    ),
    case(
        views.collapse_views,
        MAP,
        lambda b, x: b.Transpose(b.Reshape(b.Transpose(x, perm=[0, 2, 3, 1]), [1, 36, 4]), perm=[0, 2, 1]),
        "Reshape",
        lambda b, x: b.Transpose(b.Reshape(b.Transpose(x, perm=[0, 2, 3, 1]), [1, 16, 9]), perm=[0, 2, 1]),
    ),
    case(
        views.transpose_into_concat,
        (3, 4),
        lambda b, x: b.Transpose(b.Concat(b.Transpose(x), weights(2, 3), axis=0)),
        "Concat",
        lambda b, x: b.Transpose(b.Concat(x, weights(2, 4), axis=0)),
    ),
    case(
        views.drop_idle_window,
        MAP,
        lambda b, x: b.Relu(b.Pad(x, [0] * 8)),
        "Relu",
        lambda b, x: b.Relu(b.Pad(x, [0, 0, 1, 0, 0, 0, -1, 0])),
    ),
    case(
        views.pool_whole_map,
        MAP,
        lambda b, x: b.AveragePool(x, kernel_shape=[6, 6]),
        "GlobalAveragePool",
        lambda b, x: b.AveragePool(x, kernel_shape=[5, 5], strides=[5, 5]),
    ),
    case(
        slices.split_to_slices,
        TOKENS,
        lambda b, x: b.multiple("Split", 2, x, axis=1, num_outputs=2),
        "Slice Slice",
        lambda b, x: b.Slice(x, [0], [3], [1]),
    ),
    case(
        slices.gather_to_slice,
        TOKENS,
        lambda b, x: b.Gather(x, [1, 4, -1], axis=2),
        "Slice",
        lambda b, x: b.Gather(x, [1, 4, 6], axis=2),
    ),
    case(
        slices.gather_to_transpose,
        MAP,
        lambda b, x: b.Gather(x, [[0, 2, 4], [1, 3, 5]], axis=2),
        "Reshape Transpose",
        lambda b, x: b.Gather(x, [[0, 2, 4], [1, 5, 3]], axis=2),
    ),
    case(
        slices.resolve_slice,
        TOKENS,
        lambda b, x: b.Slice(b.Concat(b.Relu(x), x, axis=1), [6], [9], [1]),
        "Slice",
        lambda b, x: b.Slice(b.Concat(b.Relu(x), x, axis=1), [4], [9], [1]),
    ),
    case(
        slices.flatten_concat,
        TOKENS,
        lambda b, x: b.Concat(b.Concat(x, x, axis=-1), x, axis=2),
        "Concat",
        lambda b, x: b.Concat(b.Concat(x, x, axis=1), weights(1, 10, 2), axis=2),
    ),
    case(
        slices.slice_assignment,
        (5, 8),
        lambda b, x: b.ScatterND(x, [[1], [2]], weights(2, 8)),
        "Slice Slice Concat",
        lambda b, x: b.ScatterND(x, [[2], [1]], weights(2, 8)),
    ),
    case(
        arithmetic.drop_neutral,
        TOKENS,
        lambda b, x: b.Relu(b.Add(x, np.zeros((5, 8)))),
        "Relu",
        lambda b, x: b.Relu(b.Add(x, np.eye(5, 8, 1))),
    ),
    case(arithmetic.add_or_multiply, TOKENS, lambda b, x: b.Div(x, 3.0), "Mul", lambda b, x: b.Sub(1.0, x)),
    case(
        arithmetic.merge_constants,
        TOKENS,
        lambda b, x: b.Add(2.0, b.Add(x, weights(5, 8))),
        "Add",
        lambda b, x: b.Add(weights(5, 8, seed=1), b.Add(x, weights(5, 8))),
    ),
    case(
        arithmetic.two_at_a_time,
        TOKENS,
        lambda b, x: b.Mean(x, b.Tanh(x), weights(8)),
        "Tanh Add Add Mul",
        lambda b, x: b.Max(x, weights(8)),
    ),
    case(
        arithmetic.merge_clamps,
        TOKENS,
        lambda b, x: b.Min(b.Relu(x), 0.5),
        "Clip",
        lambda b, x: b.Min(b.Relu(x), weights(8)),
    ),
    case(
        arithmetic.split_clip,
        MAP,
        lambda b, x: b.Clip(b.Conv(x, weights(4, 4, 1, 1)), 0.25, 2.0),
        "Conv Clip Max",
        lambda b, x: b.Clip(b.Conv(x, weights(4, 4, 1, 1)), -0.25, 2.0),
        target="sa8775p",
    ),
    case(arithmetic.simple_power, TOKENS, lambda b, x: b.Pow(x, 2.0), "Mul", lambda b, x: b.Pow(x, 3.0)),
    case(
        arithmetic.drop_cast,
        TOKENS,
        lambda b, x: b.Relu(b.Cast(b.Cast(x, to=DOUBLE), to=FLOAT)),
        "Relu",
        lambda b, x: b.Relu(b.Cast(b.Cast(x, to=HALF), to=FLOAT)),
    ),
    case(
        arithmetic.drop_reduction,
        TOKENS,
        lambda b, x: b.ReduceSum(x, [0], keepdims=0),
        "Reshape",
        lambda b, x: b.ReduceSum(x, [1], keepdims=0),
    ),
    case(
        broadcasts.tile_to_expand,
        TOKENS,
        lambda b, x: b.Tile(x, [3, 1, 1]),
        "Expand",
        lambda b, x: b.Tile(x, [1, 3, 1]),
    ),
    case(
        broadcasts.postpone_expand,
        (5, 1),
        lambda b, x: b.Mul(b.Expand(x, [5, 8]), weights(8)),
        "Mul",
        lambda b, x: b.Softmax(b.Expand(x, [5, 8])),
    ),
    case(
        broadcasts.view_of_repeat,
        (8, 1),
        lambda b, x: b.Add(x, b.Transpose(b.Expand(weights(1, 8), [40_000, 8]))),
        "Add Expand",
        lambda b, x: b.Add(x, b.Reshape(b.Expand(weights(1, 8), [40_000, 8]), [8, 40_000])),
    ),
    case(
        broadcasts.shrink_constant,
        TOKENS,
        lambda b, x: b.Add(x, np.tile(weights(8), (5, 1))),
        "Add",
        lambda b, x: b.Add(x, np.tile(weights(8), (3, 1, 1))),
    ),
    case(activations.fuse_activation, TOKENS, gelu, "Gelu", lambda b, x: gelu(b, x, root=1.41)),
    case(norms.fuse_layer_norm, TOKENS, layer_norm, "LayerNormalization", lambda b, x: layer_norm(b, x, 1)),
    case(
        norms.layer_norm_over_last_axis,
        TOKENS,
        lambda b, x: b.LayerNormalization(x, weights(5, 8), axis=1),
        "Reshape LayerNormalization Reshape",
        lambda b, x: b.LayerNormalization(x, weights(8), axis=2),
    ),
    case(
        norms.group_norm_to_layer_norm,
        MAP,
        lambda b, x: b.GroupNormalization(x, weights(4), weights(4, seed=1), num_groups=2),
        "Reshape LayerNormalization Reshape Mul Add",
        batch_norm,
    ),
    case(
        layers.explicit_pads,
        MAP,
        lambda b, x: b.Conv(x, weights(4, 4, 2, 3), auto_pad="SAME_LOWER", strides=[1, 2]),
        "Conv",
        conv,
    ),
    case(
        layers.pad_into_conv,
        MAP,
        lambda b, x: conv(b, b.Pad(x, [0, 0, 0, 1, 0, 0, 2, 0])),
        "Conv",
        lambda b, x: conv(b, b.Pad(x, [0, 0, 0, 1, 0, 0, 2, 0], 0.5)),
    ),
    case(
        layers.matmul_to_gemm,
        TOKENS,
        linear,
        "Reshape Gemm Reshape",
        lambda b, x: b.MatMul(x, weights(2, 8, 3)),
    ),
    case(
        layers.plain_gemm,
        (5, 8),
        lambda b, x: b.Gemm(x, weights(8, 3), weights(1, 3), alpha=0.5, beta=2.0),
        "Gemm",
        lambda b, x: b.Gemm(x, weights(3, 8), weights(3), transB=1),
    ),
    case(
        layers.activation_after_layer,
        TOKENS,
        lambda b, x: b.Relu(linear(b, x)),
        "Reshape Gemm Relu Reshape",
        lambda b, x: b.Add(y := linear(b, x), b.Relu(y)),
    ),
    case(
        affine.fold_into_previous_layer,
        MAP,
        lambda b, x: b.Mul(b.Transpose(batch_norm(b, conv(b, x)), perm=[0, 2, 3, 1]), weights(4)),
        "Conv Transpose",
        lambda b, x: b.Mul(conv(b, x), weights(6)),
    ),
    case(
        affine.fold_into_next_layer,
        MAP,
        lambda b, x: conv(b, batch_norm(b, x), pad=0),
        "Conv",
        lambda b, x: conv(b, b.Add(x, weights(4, 1, 1)), pad=1),
        "pads with zeros",
    ),
    case(
        affine.fold_factor,
        TOKENS,
        lambda b, x: b.Div(scores(b, linear(b, x), x), 8.0),
        "Reshape Gemm Reshape Transpose MatMul",
        lambda b, x: b.Div(scores(b, y := linear(b, x), y), 8.0),
    ),
    case(
        affine.lone_batch_norm,
        MAP,
        lambda b, x: b.Relu(batch_norm(b, x)),
        "Conv Relu",
        lambda b, x: batch_norm(b, conv(b, x)),
    ),
    case(
        branches.merge_parallel_convs,
        MAP,
        lambda b, x: b.Sum(batch_norm(b, x), conv(b, x), b.Conv(x, weights(4, 4, 1, 5), pads=[0, 3, 0, 1])),
        "Conv",
        lambda b, x: b.Add(conv(b, x), conv(b, x, pad=2, dilations=[2, 2])),
    ),
    case(
        einsum.einsum_to_matmul,
        HEADS,
        lambda b, x: b.Einsum(x, x, equation="bhqd,bhkd->bhqk"),
        "Reshape Transpose MatMul Reshape",
        lambda b, x: b.Einsum(x, equation="bhii->bhi"),
        "diagonal",
    ),
    case(
        masks.finite_mask,
        HEADS,
        lambda b, x: b.Softmax(b.Where(CAUSAL, -np.inf, x)),
        "Add Softmax",
        lambda b, x: b.Softmax(b.Where(CAUSAL, -3.0, x)),
    ),
    case(
        masks.finite_given_mask,
        (2, 5, 5),
        lambda b, x: guarded(b, b.Add(scores(b, x, x), x)),
        "Transpose MatMul Add Softmax",
        lambda b, x: guarded(b, b.Add(scores(b, x, x), b.Tanh(x))),
    ),
    case(
        masks.drop_nan_guard,
        (2, 5, 8),
        lambda b, x: guarded(b, scores(b, x, x)),
        "Transpose MatMul Softmax",
        guarded,
        "may hold -inf",
    ),
    case(
        attention.split_projection,
        TOKENS,
        packed,
        "Reshape Gemm Reshape Gemm Reshape Transpose MatMul",
        lambda b, x: packed(b, x, overlap=1),
    ),
    case(
        attention.split_head,
        TOKENS,
        lambda b, x: mixed_head(b, x, 50),
        "Reshape Gemm Reshape Sigmoid Gemm Reshape",
        lambda b, x: mixed_head(b, x, 1),
        "no slice swamps",
    ),
    case(
        attention.project_position_apart,
        TOKENS,
        lambda b, x: linear(b, b.Add(x, 30 * weights(5, 8)), 64),
        "Reshape Gemm Add Reshape",
        lambda b, x: linear(b, b.Add(x, weights(5, 8)), 64),
        "does not swamp",
    ),
    case(
        attention.attention_in_rank_4,
        (2, 5, 8),
        attend,
        "Reshape Reshape Transpose MatMul Softmax MatMul Reshape",
        lambda b, x: attend(b, x, axis=1),
    ),
    case(
        lowering.settled_where,
        (5, 5),
        lambda b, x: b.Relu(b.Where(np.zeros((5, 5), bool), -np.inf, x)),
        "Relu",
        lambda b, x: b.Relu(b.Where(CAUSAL, -np.inf, x)),
    ),
    case(
        lowering.where_to_arithmetic,
        (5, 5),
        lambda b, x: b.Where(CAUSAL, 0.0, b.Tanh(x)),
        "Tanh Mul",
        lambda b, x: b.Where(CAUSAL, 0.0, b.Log(x)),
        "infinity or NaN",
    ),
    case(
        lowering.spell_out,
        TOKENS,
        lambda b, x: b.ReduceSumSquare(x, [1]),
        "Mul ReduceSum",
        lambda b, x: b.ReduceL1(x, [1]),
        "no Abs either",
        target=without("Abs"),
    ),
    case(
        alignment.fill_channels_with_blocks,
        (1, 8, 127, 127),
        lambda b, x: b.Conv(x, weights(128, 8, 4, 4), strides=[2, 2], pads=[2, 2, 1, 2]),
        "Pad SpaceToDepth Conv",
        lambda b, x: b.Conv(b.Slice(x, [0, 0], [16, 16], [2, 3]), weights(8, 8, 2, 2), strides=[2, 2]),
        "would not lower",
    ),
    case(
        ranks.lower_rank,
        (2, 3, 4, 5, 6),
        lambda b, x: b.Softmax(x),
        "Reshape Softmax Reshape",
        lambda b, x: b.Softmax(b.Reshape(x, [6, 4, 5, 6])),
        target="sa8775p",
    ),
]
PARAMETERS = ("rule", "dims", "hit", "expected", "miss", "reason", "options")


@pytest.mark.parametrize(PARAMETERS, CASES)
def test_four_ways(rule, dims, hit, expected, miss, reason, options):
    assert sorted(ops(assert_fires(rule, build(hit, x=dims), **options))) == sorted(expected.split())
    assert_refuses(rule, build(miss, x=dims), reason, **options)


def test_every_general_rule_has_a_case():
    families = (activations, affine, alignment, arithmetic, attention, broadcasts, einsum, folding)
    families += (branches, layers, lowering, masks, norms, ranks, slices, views)
    assert {rule for family in families for rule in family.RULES} == {case.values[0] for case in CASES}


@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("Reciprocal", lambda b, x: b.Reciprocal(x)),
        ("Abs", lambda b, x: b.Abs(x)),
        ("HardSigmoid", lambda b, x: b.HardSigmoid(x, alpha=0.7)),
        ("Mish", lambda b, x: b.Mish(x)),
        ("Softsign", lambda b, x: b.Softsign(x)),
        ("PRelu", lambda b, x: b.PRelu(x, weights(4, 1, 1))),
        ("LeakyRelu", lambda b, x: b.LeakyRelu(x, alpha=0.2)),
        ("ReduceL1", lambda b, x: b.ReduceL1(x, [1], keepdims=0)),
        ("ReduceL2", lambda b, x: b.ReduceL2(x, [1, 3])),
        ("LpNormalization", lambda b, x: b.LpNormalization(b.Relu(x), axis=1)),
        ("GlobalAveragePool", lambda b, x: b.GlobalAveragePool(x)),
        ("GlobalMaxPool", lambda b, x: b.GlobalMaxPool(x)),
        ("Col2Im", lambda b, x: b.Col2Im(b.Reshape(x, [1, 12, 12]), [6, 12], [2, 3], strides=[2, 3])),
        ("Trilu", lambda b, x: b.Trilu(x, 1, upper=0)),
        ("DepthToSpace", lambda b, x: b.DepthToSpace(b.Concat(x, b.Tanh(x), axis=1), blocksize=2)),
        (
            "DepthToSpace",
            lambda b, x: b.DepthToSpace(b.Concat(x, b.Tanh(x), axis=1), blocksize=2, mode="CRD"),
        ),
        ("SpaceToDepth", lambda b, x: b.SpaceToDepth(x, blocksize=2)),
    ],
)
def test_missing_ops_are_spelled_out(op_type, function):
    target = without(op_type)
    model = assert_fires(lowering.spell_out, build(function, x=MAP), target=target)
    assert not any(map(target.refusal, model.graph))


def test_a_temperature_after_the_mask():
    model = build(lambda b, x: b.Softmax(b.Div(b.Where(CAUSAL, -1e20, x), 8.0)), x=HEADS)
    assert ops(assert_fires(masks.finite_mask, model)) == ["Mul", "Add", "Softmax"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, x: b.Div(x, b.Add(b.Exp(b.Neg(x)), 1.0)), "Sigmoid Mul"),
        (lambda b, x: b.Reciprocal(b.Add(b.Exp(b.Neg(x)), 1.0)), "Sigmoid"),
        (lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6)), "HardSwish"),
        (lambda b, x: b.Div(b.Min(b.Max(b.Add(x, 3.0), 0.0), 6.0), 6.0), "HardSigmoid"),
        (lambda b, x: b.Where(b.Greater(x, 0.0), x, b.Mul(x, 0.1)), "LeakyRelu"),
        (lambda b, x: b.Mul(b.Add(x, b.Abs(x)), 0.5), "Relu"),
        (lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=0.2)), "HardSigmoid Mul"),
        (lambda b, x: b.Add(gelu(b, x), 1e-8), "Gelu Add"),
        (lambda b, x: b.Mul(x, b.Clip(b.Sigmoid(b.Min(x, 9.0)), 1e-3)), "Clip Sigmoid Clip Mul"),
    ],
)
def test_activations_are_known_by_their_values(function, expected):
    assert ops(rewritten(build(function, x=TOKENS)).model) == expected.split()

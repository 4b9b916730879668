"""The shapes and small graphs that the cases share."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.rewrite.helpers import weights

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

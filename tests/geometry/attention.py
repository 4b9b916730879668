"""Multi-scale deformable attention as a graph, at the ranks at which its authors write it."""

import numpy as np

from edgeexport.graph import shape
from tests.rewrite.helpers import weights

CHANNELS = 8


def attend(b, value, sizes, locations, shares):
    """value [B, tokens, heads, C], locations [B, Q, heads, levels, points, 2], shares [B, Q, heads, -1]."""
    batch, queries, heads, _, points, _ = shape(locations)
    grids, samples, start = b.Sub(b.Mul(locations, 2.0), 1.0), [], 0
    for level, (height, width) in enumerate(sizes):
        tokens = b.Transpose(b.slice(value, 1, start, start + height * width), perm=[0, 2, 3, 1])
        grid = b.Transpose(b.Gather(grids, level, axis=3), perm=[0, 2, 1, 3, 4])
        maps = b.reshape(tokens, (batch * heads, -1, height, width))
        samples.append(b.Unsqueeze(b.GridSample(maps, b.reshape(grid, (-1, queries, points, 2))), [3]))
        start += height * width
    stacked = b.reshape(b.Concat(*samples, axis=3), (batch * heads, shape(value)[3], queries, -1))
    shares = b.reshape(b.Transpose(shares, perm=[0, 2, 1, 3]), (batch * heads, 1, queries, -1))
    total = b.ReduceSum(b.Mul(stacked, shares), [-1], keepdims=0)
    return b.Transpose(b.reshape(total, (batch, -1, queries)), perm=[0, 2, 1])


def locate(b, query, reference, sizes, heads, points, style):
    """The sampling locations around points, constant points, boxes, or BEVFormer's two anchors a query."""
    batch, queries, _ = shape(query)
    width = heads * len(sizes) * points * 2
    offsets = b.Add(b.MatMul(query, weights(CHANNELS, width) / 3), weights(width))
    offsets = b.reshape(offsets, (batch, queries, heads, len(sizes), points, 2))
    reference = b.constant(weights(batch, queries, 4)) if style == "constant" else reference
    reference = b.reshape(b.Sigmoid(reference), (batch, queries, 1, 1, 1, 4))
    centre, extent = b.slice(reference, 5, 0, 2), b.slice(reference, 5, 2, 4)
    if style == "box":
        return b.Add(centre, b.Mul(b.Mul(b.Div(offsets, float(points)), extent), 0.5))
    offsets = b.Div(offsets, np.array(sizes, float)[:, None, ::-1])
    if style == "anchors":
        by_anchor = b.reshape(offsets, (batch, queries, heads, len(sizes), -1, 2, 2))
        return b.reshape(
            b.Add(b.reshape(reference, (batch, queries, 1, 1, 1, 2, 2)), by_anchor), shape(offsets)
        )
    return b.Add(centre, offsets)

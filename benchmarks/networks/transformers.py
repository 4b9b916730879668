"""Vision transformers, and the transformer detectors whose timings Horizon publishes.

The detectors follow their papers at the vendor's sizes. How the vendor lays out their tensors is not known.
"""

import onnx_ir as ir

from benchmarks.networks.convnets import bifpn, efficientnet_stages, resnet_stages
from benchmarks.networks.net import Net
from edgeexport.graph import shape

WIDTH, HEADS, QUERIES, CAMERAS = 256, 8, 900, 6  # of all four detectors

Size = tuple[int, ...]  # height and width of a map


class Transformer(Net):
    """Tokens are [batch, tokens, channels]."""

    queries_a_row = 1  # of a sampling grid. The vendor's BEVFormer packs 10 to 100, to fill the tiles

    def tokens(self, x: ir.Value) -> ir.Value:
        return self.transpose(self.reshape(x, *shape(x)[:2], -1), 0, 2, 1)

    def positioned(self, x: ir.Value) -> ir.Value:
        return self.add(x, self.weight(*shape(x)))

    def attention(self, query: ir.Value, key: ir.Value, value: ir.Value, heads: int = HEADS) -> ir.Value:
        channels = shape(query)[-1]
        q, k, v = (
            self.transpose(self.reshape(self.linear(x, channels), 1, -1, heads, channels // heads), *perm)
            for x, perm in ((query, (0, 2, 1, 3)), (key, (0, 2, 3, 1)), (value, (0, 2, 1, 3)))
        )
        mixed = self.matmul(self.op("Softmax", self.matmul(q, k)), v)
        return self.linear(self.reshape(self.transpose(mixed, 0, 2, 1, 3), *shape(query)), channels)

    def deformable(self, query: ir.Value, value: ir.Value, levels: list[Size], points: int) -> ir.Value:
        """Multi-scale deformable attention, without its output projection."""
        batch, count, _ = shape(query)
        groups, depth = batch * HEADS, WIDTH // HEADS
        maps = self.reshape(self.transpose(self.linear(value, WIDTH), 0, 2, 1), groups, depth, -1)

        def by_head(x: ir.Value) -> ir.Value:
            return self.transpose(self.reshape(x, batch, count, HEADS, -1), 0, 2, 1, 3)

        grids = by_head(self.positioned(self.linear(query, HEADS * len(levels) * points * 2)))
        grids = self.reshape(grids, groups, count, -1, 2)
        weights = self.op("Softmax", by_head(self.linear(query, HEADS * len(levels) * points)))
        samples, start = [], 0
        for i, (height, width) in enumerate(levels):
            level, grid = maps, grids
            if len(levels) > 1:
                level = self.slice(maps, 2, start, height * width)
                grid = self.slice(grids, 2, i * points, points)
            grid = self.reshape(grid, groups, -1, self.queries_a_row * points, 2)
            sampled = self.sample(self.reshape(level, groups, depth, height, width), grid)
            samples.append(self.reshape(sampled, groups, depth, count, points))
            start += height * width
        weighted = self.op("Mul", self.concat(samples, 3), self.reshape(weights, groups, 1, count, -1))
        return self.transpose(self.reshape(self.sum(weighted, 3), batch, WIDTH, count), 0, 2, 1)

    def mlp(self, x: ir.Value, hidden: int, act: str = "Relu") -> ir.Value:
        return self.linear(self.linear(x, hidden, act), shape(x)[-1])

    def update(self, x: ir.Value, change: ir.Value) -> ir.Value:
        return self.norm(self.add(change, x))

    def self_attend(self, x: ir.Value) -> ir.Value:
        keyed = self.positioned(x)
        return self.update(x, self.attention(keyed, keyed, x))

    def sample_attend(self, x: ir.Value, value: ir.Value, levels: list[Size]) -> ir.Value:
        return self.update(x, self.linear(self.deformable(self.positioned(x), value, levels, 4), WIDTH))

    def head(self, x: ir.Value, count: int) -> ir.Value:
        return self.linear(self.linear(self.linear(x, WIDTH, "Relu"), WIDTH, "Relu"), count)


def vit(side: int = 224, large: bool = False, siglip: bool = False) -> ir.Model:
    """ViT-B/16 or L/16. SigLIP has no class token, and pools by attention."""
    net = Transformer()
    channels, layers = (1024, 24) if large else (768, 12)
    x = net.tokens(net.conv(net.input(1, 3, side, side), channels, 16, 16))
    x = net.positioned(x if siglip else net.concat([net.weight(1, 1, channels), x]))
    for _ in range(layers):
        y = net.norm(x)
        x = net.add(net.attention(y, y, y, channels // 64), x)
        x = net.add(net.mlp(net.norm(x), 4 * channels, "Gelu"), x)
    x = net.norm(x)
    if not siglip:
        return net.finish(net.linear(net.slice(x, 1, 0, 1), 1000))
    pooled = net.attention(net.weight(1, 1, channels), x, x, channels // 64)
    return net.finish(net.add(net.mlp(net.norm(pooled), 4 * channels, "Gelu"), pooled))


def deformable_detr() -> ir.Model:
    net = Transformer()
    stages = resnet_stages(net, net.input(1, 3, 800, 1332), 50)
    maps = [*(net.conv(stage, WIDTH) for stage in stages[1:]), net.conv(stages[-1], WIDTH, 3, 2)]
    levels = [shape(level)[2:] for level in maps]
    memory, x = net.concat([net.tokens(level) for level in maps]), net.weight(1, QUERIES, WIDTH)
    for _ in range(6):
        memory = net.sample_attend(memory, memory, levels)
        memory = net.update(memory, net.mlp(memory, 1024))
    for _ in range(6):
        x = net.sample_attend(net.self_attend(x), memory, levels)
        x = net.update(x, net.mlp(x, 1024))
    return net.finish(net.linear(x, 80), net.head(x, 4))


def petr() -> ir.Model:
    net = Transformer()
    features = net.conv(efficientnet_stages(net, net.input(CAMERAS, 3, 512, 1408), 3)[-1], WIDTH)
    memory, x = net.reshape(net.tokens(features), 1, -1, WIDTH), net.weight(1, QUERIES, WIDTH)
    keys = net.positioned(memory)
    for _ in range(6):
        x = net.self_attend(x)
        x = net.update(x, net.attention(net.positioned(x), keys, memory))
        x = net.update(x, net.mlp(x, 2048))
    return net.finish(net.head(x, 10), net.head(x, 10))


def detr3d() -> ir.Model:
    net = Transformer()
    levels = bifpn(net, efficientnet_stages(net, net.input(CAMERAS, 3, 512, 1408), 3), WIDTH, 3)[:4]
    x = net.weight(1, QUERIES, WIDTH)
    for _ in range(6):
        x = net.self_attend(x)
        grid = net.reshape(net.transpose(net.head(x, CAMERAS * 2), 0, 2, 1), CAMERAS, QUERIES, 1, 2)
        weights = net.op("Sigmoid", net.linear(net.positioned(x), CAMERAS * len(levels)))
        weights = net.transpose(net.reshape(weights, QUERIES, 1, CAMERAS, -1), 2, 1, 0, 3)
        weighted = net.op("Mul", net.concat([net.sample(level, grid) for level in levels], 3), weights)
        mixed = net.reshape(net.sum(net.sum(weighted, 3), 0), 1, WIDTH, QUERIES)
        x = net.update(x, net.linear(net.transpose(mixed, 0, 2, 1), WIDTH))
        x = net.update(x, net.mlp(x, 512))
    return net.finish(net.head(x, 10), net.head(x, 10))


def bevformer_tiny() -> ir.Model:
    """A 50x50 BEV. GridSample packs each camera's cells into 20x32, and returns two cameras a cell."""
    net = Transformer()
    side, cells, net.queries_a_row = 50, 20 * 32, 20
    features = resnet_stages(net, net.input(CAMERAS, 3, 480, 800), 50)[-1]
    features = net.conv(net.conv(features, WIDTH), WIDTH, 3)
    memory, bev = net.positioned(net.tokens(features)), net.weight(1, side * side, WIDTH)
    history = net.tokens(net.sample(net.input(1, WIDTH, side, side), net.input(1, side, side, 2)))

    def rearrange(tokens: ir.Value, rows: int, count: int) -> ir.Value:
        planes = net.transpose(net.reshape(tokens, 1, -1, WIDTH), 0, 2, 1)
        grid = net.weight(1, rows * count // 20, 20, 2)
        picked = net.sample(net.reshape(planes, 1, WIDTH, -1, 10), grid, "nearest")
        return net.reshape(net.tokens(picked), rows, count, WIDTH)

    for _ in range(3):
        both = net.concat([history, bev], 0)
        mixed = net.sum(net.deformable(net.positioned(both), both, [(side, side)], 4), 0)
        bev = net.update(bev, net.linear(net.reshape(mixed, *shape(bev)), WIDTH))
        seen = net.deformable(rearrange(bev, CAMERAS, cells), memory, [shape(features)[2:]], 8)
        mixed = net.sum(rearrange(seen, 2, side * side), 0)
        bev = net.update(bev, net.linear(net.reshape(mixed, *shape(bev)), WIDTH))
        bev = net.update(bev, net.mlp(bev, 512))
    x, boxes = net.weight(1, QUERIES, WIDTH), []
    for _ in range(6):
        x = net.sample_attend(net.self_attend(x), bev, [(side, side)])
        x = net.update(x, net.mlp(x, 512))
        boxes.append(net.head(x, 10))
    return net.finish(bev, net.head(x, 10), *boxes)

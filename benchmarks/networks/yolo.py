"""YOLOv8 and YOLO12 at 640x640, up to the raw heads: the published timings leave decoding to the host."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from benchmarks.networks.net import Net, width
from edgeexport.graph import shape

# Blocks in a short stage, and the channels at strides 2 to 32.
YOLO_V8 = {
    "n": (1, (16, 32, 64, 128, 256)),
    "s": (1, (32, 64, 128, 256, 512)),
    "m": (2, (48, 96, 192, 384, 576)),
    "l": (3, (64, 128, 256, 512, 512)),
    "x": (3, (80, 160, 320, 640, 640)),
}
YOLO_12 = {
    "n": (1, (16, 32, 64, 128, 256)),
    "s": (1, (32, 64, 128, 256, 512)),
    "m": (1, (64, 128, 256, 512, 512)),
    "l": (2, (64, 128, 256, 512, 512)),
    "x": (2, (96, 192, 384, 768, 768)),
}
HEAD_WIDTH = 32  # of YOLO12's attention

Block = Callable[[ir.Value], ir.Value]


class Yolo(Net):
    def unit(self, x: ir.Value, channels: int, kernel: int = 1, stride: int = 1) -> ir.Value:
        return self.conv(x, channels, kernel, stride, "SiLU")

    def bottleneck(self, x: ir.Value, shrink: int = 1, residual: bool = True) -> ir.Value:
        y = self.unit(self.unit(x, width(x) // shrink, 3), width(x), 3)
        return self.add(y, x) if residual else y

    def split_stage(self, x: ir.Value, channels: int, count: int, block: Block, shrink: int = 2) -> ir.Value:
        """C2f and C3k2: half of the channels pass through the blocks, and every step is kept."""
        inner = channels // shrink
        x = self.unit(x, 2 * inner)
        return self._chain([self.slice(x, 1, start, inner) for start in (0, inner)], channels, count, block)

    def chain_stage(self, x: ir.Value, channels: int, count: int, block: Block) -> ir.Value:
        """A2C2f."""
        return self._chain([self.unit(x, channels // 2)], channels, count, block)

    def _chain(self, steps: list[ir.Value], channels: int, count: int, block: Block) -> ir.Value:
        for _ in range(count):
            steps.append(block(steps[-1]))
        return self.unit(self.concat(steps), channels)

    def c3k(self, x: ir.Value) -> ir.Value:
        deep = self.bottleneck(self.bottleneck(self.unit(x, width(x) // 2)))
        return self.unit(self.concat([deep, self.unit(x, width(x) // 2)]), width(x))

    def area_attention(self, x: ir.Value, areas: int, ratio: float) -> ir.Value:
        """Two transformer blocks whose attention stays within horizontal bands."""
        dims, heads = shape(x), width(x) // HEAD_WIDTH
        for _ in range(2):
            bands = self.reshape(self.conv(x, 3 * width(x)), heads, 3 * HEAD_WIDTH, areas, -1)
            bands = self.transpose(bands, 2, 0, 1, 3)  # [areas, heads, 3 * 32, tokens]
            q, k, v = (self.slice(bands, 2, i * HEAD_WIDTH, HEAD_WIDTH) for i in range(3))
            weights = self.op("Softmax", self.matmul(self.transpose(q, 0, 1, 3, 2), k))
            mixed = self.matmul(v, self.transpose(weights, 0, 1, 3, 2))
            mixed, v = (self.reshape(self.transpose(y, 1, 2, 0, 3), *dims) for y in (mixed, v))
            x = self.add(self.conv(self.add(self.depthwise(v, 7), mixed), width(x)), x)
            x = self.add(self.conv(self.unit(x, int(width(x) * ratio)), width(x)), x)
        return x

    def merge(self, coarse: ir.Value, fine: ir.Value) -> ir.Value:
        return self.concat([self.upsample(coarse, fine), fine])

    def descend(self, fine: ir.Value, coarse: ir.Value) -> ir.Value:
        return self.concat([self.unit(fine, width(fine), 3, 2), coarse])

    def detect(self, levels: list[ir.Value], separable: bool) -> ir.Model:
        box_width, class_width = max(64, width(levels[0]) // 4), max(80, width(levels[0]))
        outputs = []
        for level in levels:
            boxes = classes = level
            for _ in range(2):
                boxes = self.unit(boxes, box_width, 3)
                if separable:
                    classes = self.depthwise(classes, act="SiLU")
                classes = self.unit(classes, class_width, 1 if separable else 3)
            outputs += [self.conv(boxes, 64), self.conv(classes, 80)]
        return self.finish(*outputs)


def yolo_v8(scale: str) -> ir.Model:
    net, (count, widths) = Yolo(), YOLO_V8[scale]
    x = net.unit(net.input(1, 3, 640, 640), widths[0], 3, 2)
    stages = []
    for channels, blocks in zip(widths[1:], (count, 2 * count, 2 * count, count), strict=True):
        x = net.split_stage(net.unit(x, channels, 3, 2), channels, blocks, net.bottleneck)
        stages.append(x)
    pooled = [net.unit(x, widths[4] // 2)]
    for _ in range(3):
        pooled.append(net.max_pool(pooled[-1], 5, 1))
    p5 = net.unit(net.concat(pooled), widths[4])
    neck = partial(net.split_stage, count=count, block=partial(net.bottleneck, residual=False))
    p4 = neck(net.merge(p5, stages[2]), widths[3])
    p3 = neck(net.merge(p4, stages[1]), widths[2])
    p4 = neck(net.descend(p3, p4), widths[3])
    return net.detect([p3, p4, neck(net.descend(p4, p5), widths[4])], separable=False)


def yolo_12(scale: str) -> ir.Model:
    net, (count, widths) = Yolo(), YOLO_12[scale]
    early = net.c3k if scale in "mlx" else partial(net.bottleneck, shrink=2)
    x = net.unit(net.input(1, 3, 640, 640), widths[0], 3, 2)
    for stage in (1, 2):
        x = net.split_stage(net.unit(x, widths[stage], 3, 2), widths[stage + 1], count, early, shrink=4)
    stages = [x]
    for channels, areas in ((widths[3], 4), (widths[4], 1)):
        x = net.unit(x, channels, 3, 2)
        attention = partial(net.area_attention, areas=areas, ratio=1.2 if scale in "lx" else 2)
        y = net.chain_stage(x, channels, 2 * count, attention)
        x = net.add(net.op("Mul", y, net.weight(channels, 1, 1)), x) if scale in "lx" else y
        stages.append(x)
    p4 = net.chain_stage(net.merge(x, stages[1]), widths[3], count, net.c3k)
    p3 = net.chain_stage(net.merge(p4, stages[0]), widths[2], count, net.c3k)
    p4 = net.chain_stage(net.descend(p3, p4), widths[3], count, net.c3k)
    p5 = net.split_stage(net.descend(p4, x), widths[4], count, net.c3k)
    return net.detect([p3, p4, p5], separable=True)

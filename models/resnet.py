"""ResNet (He et al., 2016), under the parameter names that torchvision's and timm's checkpoints use."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from edgeexport.models.deformable_conv import DeformableConv

STAGE_WIDTHS = (64, 128, 256, 512)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def _spatial(width: int, stride: int, deformable: bool) -> nn.Conv2d:
    return DeformableConv(width, width, stride) if deformable else _conv(width, width, 3, stride)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(
        self, inputs: int, width: int, stride: int, caffe: bool = False, deformable: bool = False
    ) -> None:
        """The stride is on the first convolution in either style."""
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _spatial(width, 1, deformable), nn.BatchNorm2d(width)
        self.downsample = _shortcut(inputs, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(
        self, inputs: int, width: int, stride: int, caffe: bool = False, deformable: bool = False
    ) -> None:
        """The `caffe` style strides in the first convolution. Its weights have the same names and shapes."""
        super().__init__()
        outputs = width * self.expansion
        self.conv1, self.bn1 = _conv(inputs, width, 1, stride if caffe else 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _spatial(width, 1 if caffe else stride, deformable), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        y = self.bn2(self.conv2(y)).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


class ResNet(nn.Module):
    """The backbone: an image [B, 3, H, W] to one feature map a stage, at strides 4, 8, 16 and 32."""

    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        depths: Sequence[int],
        widths: Sequence[int] = STAGE_WIDTHS,
        caffe: bool = False,
        deformable_stages: Collection[int] = (),
    ) -> None:
        """Stages count from 1."""
        super().__init__()
        self.conv1, self.bn1 = _conv(3, widths[0], 7, 2), nn.BatchNorm2d(widths[0])
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.channels = [width * block.expansion for width in widths]
        inputs = widths[0]
        for stage, (depth, width, outputs) in enumerate(zip(depths, widths, self.channels, strict=True), 1):
            style = caffe, stage in deformable_stages
            first = block(inputs, width, 1 if stage == 1 else 2, *style)
            rest = (block(outputs, width, 1, *style) for _ in range(depth - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))
            inputs = outputs

    def forward(self, image: Tensor) -> list[Tensor]:
        x = self.maxpool(self.bn1(self.conv1(image)).relu())
        features = []
        for stage in range(1, len(self.channels) + 1):
            x = self.get_submodule(f"layer{stage}")(x)
            features.append(x)
        return features


def resnet50(caffe: bool = False, deformable_stages: Collection[int] = ()) -> ResNet:
    return ResNet(Bottleneck, (3, 4, 6, 3), STAGE_WIDTHS, caffe, deformable_stages)

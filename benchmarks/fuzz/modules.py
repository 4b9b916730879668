"""Random stacks of PyTorch's own layers, which also go through capture."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.fuzz.sketch import Sketch


class Tokens(nn.Module):
    """Applies a layer to a map's positions."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.flatten(2).mT).mT.reshape(x.shape)


class Stack(nn.Module):
    """Layers that keep the shape, of which some add an earlier result. Maps are [1, C, H, W]."""

    def __init__(self, s: Sketch, width: int) -> None:
        super().__init__()
        activation = s.pick(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish, nn.PReLU, nn.Mish)
        makers: list[Callable[[], list[nn.Module]]] = [
            lambda: [nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width), activation()],
            lambda: [nn.Conv2d(width, width, 3, 1, 1, groups=width, padding_mode="reflect"), activation()],
            lambda: [nn.GroupNorm(2, width), nn.Conv2d(width, width, 1)],
            lambda: [nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode=s.pick("nearest", "bilinear"))],
            lambda: [nn.PixelUnshuffle(2), nn.ConvTranspose2d(4 * width, width, 2, 2), activation()],
            lambda: [Tokens(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), activation()))],
            lambda: [Tokens(nn.TransformerEncoderLayer(width, 2, 12, batch_first=True))],
        ]
        self.layers = nn.ModuleList(nn.Sequential(*s.pick(*makers)()) for _ in range(2 + s.below(3)))
        self.skips = [s.pick(None, s.below(index + 1)) for index in range(len(self.layers))]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = [x]
        for layer, skip in zip(self.layers, self.skips, strict=True):
            maps.append(layer(maps[-1]) if skip is None else layer(maps[-1]) + maps[skip])
        return {"last": maps[-1], "pooled": maps[-2].amax((2, 3))}


def random_module(s: Sketch, width: int) -> nn.Module:
    with torch.random.fork_rng():
        torch.manual_seed(s.below(2**31))
        return Stack(s, width).eval()

"""The feature pyramid network (Lin et al., 2017), under the parameter names of mmdetection's checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)))


class FPN(nn.Module):
    """Merges the last `len(channels)` maps of a backbone, and returns the finest `levels` of them."""

    def __init__(self, channels: Sequence[int], width: int = 256, levels: int | None = None) -> None:
        super().__init__()
        self.lateral_convs = nn.ModuleList(_conv(inputs, width, 1) for inputs in channels)
        self.fpn_convs = nn.ModuleList(_conv(width, width, 3) for _ in range(levels or len(channels)))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        used = features[-len(self.lateral_convs) :]
        merged = [conv(x) for conv, x in zip(self.lateral_convs, used, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + functional.interpolate(
                merged[level + 1], merged[level].shape[-2:]
            )
        return [conv(x) for conv, x in zip(self.fpn_convs, merged, strict=False)]

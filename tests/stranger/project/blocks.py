"""What the detectors beside this file import, as the files of a user's project do."""

from torch import nn


def conv(inputs, outputs, stride=1, activation=nn.ReLU):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        nn.BatchNorm2d(outputs),
        activation(inplace=True),
    )


class Pyramid(nn.Module):
    """Maps of 16 channels at strides 4 and 8."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.fine = nn.Sequential(conv(3, 8, 2, activation), conv(8, 16, 2, activation))
        self.coarse = conv(16, 16, 2, activation)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        return [fine + nn.functional.interpolate(coarse, size=fine.shape[-2:]), coarse]

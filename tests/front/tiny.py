"""Tiny seeded models and data, for tests of any stage."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from edgeexport.capture.module import ModuleSource, private_copy
from edgeexport.models.detr import DETR
from edgeexport.models.resnet import Bottleneck, ResNet


def seeded(model, seed=0):
    """Redraw every matrix and BatchNorm statistic, so that no layer is an identity or zero."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return model.eval()


class Classifier(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
        )
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(16, classes)

    def forward(self, image):
        return {"logits": self.head(self.dropout(self.body(image).mean((2, 3))))}


def classifier(classes=10):
    """Takes `image` [1, 3, H, W] and returns `logits`."""
    torch.manual_seed(0)
    return seeded(Classifier(classes))


def detector(position="sine"):
    """DETR, narrow and shallow: takes `image` [1, 3, H, W] at stride 8; returns `logits` and `boxes`."""
    torch.manual_seed(0)
    backbone = ResNet(Bottleneck, (1, 1), (8, 8))
    return seeded(DETR(backbone, 5, queries=8, width=16, heads=2, hidden=32, layers=1, position=position))


def noise(count, **shapes):
    """`count` feeds of standard normal inputs: `noise(4, image=(1, 3, 32, 32))`."""
    rng = np.random.default_rng(0)
    return [
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)
    ]


def captured(model, example):
    """The source graph of a module, for the example's inputs."""
    return ModuleSource(private_copy(model)).capture(example)


def write_images(folder, count, size=(40, 30)):
    """Smooth random pictures, named 0.png, 1.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8))
        coarse.resize(size, Image.BICUBIC).save(folder / f"{index}.png")
    return folder

"""The wrapper that the manual proposes for a `forward` that takes `img_metas`."""

import nets
from torch import nn


class TensorMetas(nets.Projecting):
    def matrices(self, img, img_metas):
        return img_metas[0]["lidar2img"][None]


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.detector = TensorMetas()

    def forward(self, images, lidar2img):
        return self.detector(images, img_metas=[{"lidar2img": lidar2img}])

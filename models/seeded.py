"""Seeded weights for models without a checkpoint. They show structure and latency, not task accuracy.

Default initialization would test nothing: the image fades out on its way through the network, and all
queries predict alike. Here every matrix is redrawn, and statistics are taken from one batch.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.resnet import BasicBlock, Bottleneck

BRANCH_GAIN = 0.2  # of a residual branch. Trained ones are small too, and large ones make a deep net chaotic.
CLASS_LOGITS = (-4.0, 1.2)  # their mean and deviation: of 9,000, a few dozen then score above 0.3


def redraw(model: nn.Module) -> None:
    """Draw every matrix so that it keeps the scale of its input, from torch's global generator."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            if module.bias is not None:
                nn.init.normal_(module.bias, std=0.05)
        elif isinstance(module, BasicBlock | Bottleneck):
            nn.init.constant_(
                (module.bn3 if isinstance(module, Bottleneck) else module.bn2).weight, BRANCH_GAIN
            )


@torch.no_grad()
def standardize(
    model: nn.Module, run: Callable[[], object], layers: Mapping[nn.Module, tuple[float, float]]
) -> None:
    """Take BatchNorm statistics from `run()`, and give the results of `layers` a (mean, deviation) there.

    `layers` are Linear or Conv2d with a bias. Centring them removes the part of random features that is the
    same everywhere, so that what remains depends on the input.
    """

    def take_statistics(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        variance, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        norm.running_var = variance + 0.1 * variance.mean()  # a channel that is quiet here may not stay so

    def rescale(layer: nn.Linear | nn.Conv2d, inputs: tuple[Tensor], result: Tensor) -> Tensor:
        assert layer.bias is not None
        mean, deviation = layers[layer]
        rows = (result.movedim(1, -1) if isinstance(layer, nn.Conv2d) else result).flatten(0, -2)
        gain = deviation / (rows - rows.mean(0)).std()
        layer.weight *= gain
        layer.bias.copy_((layer.bias - rows.mean(0)) * gain + mean)
        return layer.forward(*inputs)

    norms = (module for module in model.eval().modules() if isinstance(module, nn.BatchNorm2d))
    hooks = [norm.register_forward_pre_hook(take_statistics) for norm in norms]
    hooks += [layer.register_forward_hook(rescale) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()


def cloudy_images(count: int, height: int, width: int) -> Tensor:
    """Noise [count, 3, H, W] of unit variance. As in photos, most of its power is in large grey shapes."""
    images = torch.zeros(count, 3, height, width)
    for cell in (2, 4, 8, 16, 32, 64):
        size = (height // cell + 1, width // cell + 1)
        noise = torch.randn(count, 1, *size) + 0.3 * torch.randn(count, 3, *size)
        images += cell**0.5 * functional.interpolate(noise, (height, width), mode="bilinear")
    return images / images.std()


def street_images(count: int, height: int, width: int) -> Tensor:
    """Clouds with grain, whose exposure and tint differ as those of a vehicle's cameras do."""
    clouds = cloudy_images(count, height, width) * torch.linspace(0.4, 1.4, count)[:, None, None, None]
    grain, exposure = 0.25 * torch.randn(count, 1, height, width), 0.8 * torch.randn(count, 1, 1, 1)
    return clouds + grain + exposure + 0.3 * torch.randn(count, 3, 1, 1)


def camera_ring(cameras: int, height: int, width: int) -> Tensor:
    """`lidar2img` [cameras, 4, 4] of level cameras that look outwards, each with a 65 degree view."""
    focal = 0.79 * width
    intrinsics = torch.tensor([[focal, 0, width / 2], [0, focal, height / 3], [0, 0, 1]])
    angles = torch.arange(cameras) * (2 * torch.pi / cameras)
    sin, cos, zero = angles.sin(), angles.cos(), torch.zeros(cameras)
    right_down_forward = torch.stack((cos, -sin, zero, zero, zero, zero - 1, sin, cos, zero), -1)
    matrices = torch.eye(4).repeat(cameras, 1, 1)
    matrices[:, :3, :3] = intrinsics @ right_down_forward.view(-1, 3, 3)
    return matrices

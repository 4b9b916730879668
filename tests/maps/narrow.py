"""Narrow map models, and frames from a ring of cameras."""

import math

import torch

from edgeexport.models import maptr, seeded

NARROW = {
    "backbone_depths": (1, 1, 1, 1),
    "backbone_widths": (8, 8, 16, 16),
    "width": 32,
    "heads": 2,
    "hidden": 32,
    "grid": (20, 10),
    "layers": 2,
    "polylines": 12,
    "points": 4,
}
HEIGHT, WIDTH = 64, 96


def narrow(name, **settings):
    torch.manual_seed(0)
    return getattr(maptr, name)(**NARROW | settings).eval()


def pose(x, y, degrees):
    matrix = torch.eye(4, dtype=torch.float64)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix[:2] = matrix.new_tensor([[cos, -sin, 0, x], [sin, cos, 0, y]])
    return matrix


def frame(seed=0, degrees=(0, 55, -55, 180, -110, 110), focal=76.0):
    """Every input that a model without history may read. The cameras are turned by `degrees` from +y."""
    torch.manual_seed(seed)
    intrinsics = torch.eye(4)
    intrinsics[:2, :3] = torch.tensor([[focal, 0, WIDTH / 2], [0, focal, HEIGHT / 2]])
    looking_ahead = torch.tensor([[1.0, 0, 0, 0.03], [0, 0, 1, 0.51], [0, -1, 0, 0], [0, 0, 0, 1]])
    camera2ego = torch.stack([pose(0, 0, angle).float() @ looking_ahead for angle in degrees])
    to_image = intrinsics @ camera2ego.inverse()
    return {
        "images": seeded.cloudy_images(len(degrees), HEIGHT, WIDTH),
        "lidar2img": to_image,
        "ego2img": to_image,
        "can_bus": torch.randn(18),
        "camera2ego": camera2ego,
        "camera_intrinsics": intrinsics.repeat(len(degrees), 1, 1),
        "img_aug_matrix": torch.eye(4).repeat(len(degrees), 1, 1),
        "lidar2ego": torch.eye(4),
        "sd_map": (torch.rand(1, 10, 20) < 0.2).float(),
    }

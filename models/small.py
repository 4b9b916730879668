"""Narrow PETR, Sparse4D and MapTROE, trained on the synthetic drive. They know nothing about real roads.

`settings` are arguments of the model's class. Without `trained`, the weights are those before training.
"""

from importlib import resources
from typing import Any, TypeVar

import safetensors.torch
from torch import nn

from edgeexport.models.maptr import OE, MapTR
from edgeexport.models.petr import PETR
from edgeexport.models.resnet import BasicBlock, ResNet
from edgeexport.models.sparse4d import Sparse4D

Model = TypeVar("Model", bound=nn.Module)


def _with_weights(model: Model, name: str, trained: bool) -> Model:
    if trained:
        file = resources.files("edgeexport.models") / "weights" / f"{name}.safetensors"
        model.load_state_dict(safetensors.torch.load(file.read_bytes()))
    return model.eval()


def _backbone() -> ResNet:
    return ResNet(BasicBlock, (1, 1, 1), (16, 32, 64))


def petr_small(trained: bool = True, **settings: Any) -> PETR:
    sizes: dict[str, Any] = {
        "queries": 128,
        "width": 64,
        "heads": 4,
        "hidden": 128,
        "layers": 2,
        "detections": 60,
        "depth_bins": 8,
        "frustum_extent": (-45, -45, -15, 45, 45, 5),
        "box_extent": (-36, -36, -3, 36, 36, 1),
    }
    return _with_weights(PETR(_backbone(), **sizes | settings), "petr_small", trained)


def sparse4d_small(trained: bool = True, **settings: Any) -> Sparse4D:
    sizes: dict[str, Any] = {
        "instances": 80,
        "temporal": 32,
        "width": 48,
        "heads": 2,
        "hidden": 96,
        "stages": 3,
        "levels": 2,
        "learned_points": 1,
        "detections": 40,
    }
    return _with_weights(Sparse4D(_backbone(), **sizes | settings), "sparse4d_small", trained)


def maptroe_small(trained: bool = True, **settings: Any) -> MapTR:
    sizes: dict[str, Any] = {
        "backbone_depths": (1, 2),
        "backbone_widths": (32, 48),
        "neck_levels": 2,
        "width": 48,
        "heads": 3,
        "hidden": 96,
        "grid": (40, 20),
        "pillar": (0.0,),
        "layers": 2,
        "polylines": 24,
        "extra_polylines": 40,
        "points": 12,
    }
    return _with_weights(MapTR(**OE | sizes | settings), "maptroe_small", trained)

"""Muon (Jordan et al., 2024) for the hidden layers, which learns in fewer steps than Adam."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from edgeexport.training.optimizer import MOMENTUM, orthogonalized


class Muon(torch.optim.Optimizer):
    """Unlike torch's, it takes convolutions, and all matrices of one shape at once: small ones need that."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        super().__init__([{"params": x} for x in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights, rate = group["params"], group["lr"]
            gradients = torch.stack([torch.zeros_like(x) if x.grad is None else x.grad for x in weights])
            average = self.state[weights[0]].setdefault("average", torch.zeros_like(gradients))
            matrices = gradients.lerp(average.lerp_(gradients, 1 - MOMENTUM), MOMENTUM).flatten(2)
            updates = orthogonalized(matrices).mul_(rate)
            for weight, update in zip(weights, updates.reshape(gradients.shape), strict=True):
                weight.mul_(1 - rate * group["weight_decay"]).sub_(update)

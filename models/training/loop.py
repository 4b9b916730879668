"""The training loop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from edgeexport.models.training.data import Batch
from edgeexport.models.training.objective import Objective
from edgeexport.models.training.optimizer import Muon
from edgeexport.training.optimizer import THIN

WARM_UP = 60  # steps
COOL_DOWN = 0.6  # the last share of the steps, over which the rate falls to zero
GENTLE = 0.2  # of the rate
LARGEST_GRADIENT = 30.0
CONVOLUTIONAL = ("img_backbone", "img_neck", "sd_map_fusion", "position_encoder", "adapt_pos3d")


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    rate: float
    weight_decay: float = 0.1


def fit(objective: Objective, batches: Iterator[Batch], schedule: Schedule) -> Iterator[dict[str, float]]:
    """Train, and after each step give its losses."""
    objective.train().to(memory_format=torch.channels_last)
    _convolve_in_bfloat16(objective.model)
    optimizers = _optimizers(objective, schedule)
    parameters = list(objective.parameters())

    def share(step: int) -> float:
        return min((step + 1) / WARM_UP, 1, (1 - step / schedule.steps) / COOL_DOWN)

    rates = [torch.optim.lr_scheduler.LambdaLR(optimizer, share) for optimizer in optimizers]
    for _ in range(schedule.steps):
        losses = objective(next(batches))
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(parameters, LARGEST_GRADIENT, foreach=True)
        for optimizer, rate in zip(optimizers, rates, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
        yield {name: loss.item() for name, loss in losses.items()}


def _optimizers(objective: Objective, schedule: Schedule) -> list[torch.optim.Optimizer]:
    gentle = [x for layer in objective.gentle for x in layer.parameters()]
    layers = [
        x for x in objective.modules() if isinstance(x, nn.Linear | nn.Conv2d) and x not in objective.gentle
    ]
    hidden = [x.weight for x in layers if min(x.weight.flatten(1).shape) >= THIN]
    taken = {*gentle, *hidden}
    thin = [x.weight for x in layers if x.weight not in taken]
    taken |= {*thin}
    groups: list[dict[str, Any]] = [
        {"params": gentle, "lr": GENTLE * schedule.rate},
        {"params": thin},
        {"params": [x for x in objective.parameters() if x not in taken], "weight_decay": 0.0},
    ]
    rate, decay = schedule.rate, schedule.weight_decay
    adam = torch.optim.AdamW(groups, rate, (0.9, 0.98), weight_decay=decay, fused=True)
    return [adam, Muon(hidden, rate, decay)]


def _convolve_in_bfloat16(model: nn.Module) -> None:
    """While it trains, if the CPU is faster so. Coordinates need more bits, so the rest stays float32."""
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        return

    def enter(module: nn.Module, _: object) -> None:
        torch.set_autocast_enabled("cpu", module.training)

    def leave(module: nn.Module, _: object, result: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
        torch.set_autocast_enabled("cpu", False)
        torch.clear_autocast_cache()
        if module is model.img_backbone:
            return result  # the neck goes on in bfloat16
        return result.float() if isinstance(result, Tensor) else [x.float() for x in result]

    for name, module in model.named_children():
        if name in CONVOLUTIONAL:
            module.register_forward_pre_hook(enter)
            module.register_forward_hook(leave)

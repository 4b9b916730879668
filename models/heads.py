"""The prediction branches of query-based detectors, numbered as in their authors' checkpoints."""

from torch import Tensor, nn


def logit(p: Tensor, eps: float = 1e-5) -> Tensor:
    """The inverse sigmoid, kept finite at 0 and 1."""
    p = p.clamp(0, 1)
    return (p.clamp(min=eps) / (1 - p).clamp(min=eps)).log()


def rows(x: Tensor, index: Tensor) -> Tensor:
    """The rows `index` [B, K] of `x` [B, N, C]."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[-1]))


def class_branch(width: int, classes: int) -> nn.Sequential:
    hidden = (part for _ in range(2) for part in (nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, classes))


def regression_branch(width: int, outputs: int) -> nn.Sequential:
    hidden = (part for _ in range(2) for part in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, outputs))

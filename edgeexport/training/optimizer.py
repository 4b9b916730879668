"""Which way a step goes: Muon (Jordan et al., 2024) for the filters, and Adam for the rest.

Adam moves every weight by the same amount. Where inputs are correlated those moves add up in a few of a
layer's outputs, and at any rate that changes an integer they do more harm than good. Muon moves all alike.
"""

from collections.abc import Callable

from torch import Tensor

from edgeexport.training.checkpoint import Progress

MOMENTUM, POWER_MOMENTUM = 0.9, 0.99
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # of an odd quintic that drives singular values towards 1
ADAM_RMS = 0.2  # of Adam's typical update, so that a learning rate means the same for both
THIN = 12  # a matrix with a side below this is left to Adam
GENTLE = 0.1  # of the rate, for what Adam moves: a bias or a scale acts on a whole channel or tensor


def advance(
    progress: Progress, gradient: Tensor, rate: float, filters: Callable[[Tensor], list[Tensor]]
) -> None:
    """Take one step. `filters` gives the views of a vector that are the layers' weights."""
    progress.step += 1
    momentum = progress.momentum.lerp_(gradient, 1 - MOMENTUM)
    power = progress.power.lerp_(gradient.square(), 1 - POWER_MOMENTUM)
    share, power_share = (1 - decay ** int(progress.step) for decay in (MOMENTUM, POWER_MOMENTUM))
    update = momentum * (GENTLE / share) / ((power / power_share).sqrt() + 1e-15)
    for part, matrix in zip(filters(update), filters(gradient.lerp(momentum, MOMENTUM)), strict=True):
        if min(matrix.shape) >= THIN:
            part.copy_(orthogonalized(matrix[None])[0])
    progress.vector.sub_(update, alpha=rate)


def orthogonalized(matrices: Tensor) -> Tensor:
    """[N, rows, columns] with the same singular vectors and nearly equal singular values, at `ADAM_RMS`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x * (ADAM_RMS * matrices.shape[2] ** 0.5)

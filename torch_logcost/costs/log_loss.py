"""The loss from probabilities, for those who have no logits."""

import torch
from torch import Tensor

from .._checks import NUMBER, checked_batch
from ..kernels.contract import Loss
from .bce import batch_cost

_LOSS = Loss(of_probability=1.0)


def log_loss(probability: Tensor | float, target: Tensor | float) -> Tensor:
    """L(ŷ, y) = −[y·log ŷ + (1 − y)·log(1 − ŷ)] for each example, with no clamp.

    A certain prediction costs 0 if it is right and infinity if it is wrong. Prefer `bce_cost` where you
    have logits: in float32, σ(z) is exactly 1 from z = 17 on. A value outside [0, 1] raises ValueError on the CPU,
    and gives NaN elsewhere.

    Args:
        probability: ŷ, of any shape, or a number.
        target: y, in [0, 1]: the same shape, or a number.

    Returns:
        The losses, in the probability's dtype but at least float32; float64 for a number.

    >>> log_loss(torch.tensor([0.9, 0.0]), torch.tensor([1, 1]))
    tensor([0.1054,    inf])
    """
    if not isinstance(probability, Tensor) and isinstance(probability, NUMBER):
        like = target if isinstance(target, Tensor) else torch.empty(())
        probability = like.new_full((), probability, dtype=torch.float64).expand(like.shape)
    return batch_cost(checked_batch(probability, target, loss=_LOSS, name="probability"), "none")

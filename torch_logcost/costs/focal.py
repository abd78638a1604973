"""The focal loss, for detection and other work with few positives."""

import math

from torch import Tensor

from .._checks import check_options, checked_batch
from ..kernels.contract import Loss
from .bce import batch_cost


def focal_loss(
    input: Tensor,
    target: Tensor | float,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """torchvision's `sigmoid_focal_loss`, exact in both tails and in one pass over memory.

    Each element's loss is α_t · (1 − p_t)^γ · BCE, with 1 − p_t = y·σ(−z) + (1 − y)·σ(z) and
    α_t = α·y + (1 − α)·(1 − y). The gradient flows through the factor.

    Args:
        input: logits z of any shape.
        target: y, as for `bce_cost`: a number, or the same shape, in [0, 1].
        alpha: the positives' share of the weight, in [0, 1]. A negative one means α_t = 1.
        gamma: 0 or more. The larger it is, the less the easy examples count.
        reduction: "none", "sum", or "mean" over the unmasked elements.
        mask: bool or integer, broadcast to the input's shape. Where it is 0 an element counts nowhere.

    Returns:
        The losses, or their sum or mean, in the input's dtype but at least float32.

    >>> focal_loss(torch.tensor([2.0, 2.0]), torch.tensor([1, 0]))
    tensor([4.5089e-04, 1.2376e+00])
    """
    check_options(reduction)
    if not alpha <= 1:
        raise ValueError(f"alpha must lie in [0, 1], or be negative for no balancing, but is {alpha!r}")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and not negative, but is {gamma!r}")
    loss = Loss(alpha=float(alpha) if alpha >= 0 else None, gamma=float(gamma) if gamma else None)
    return batch_cost(checked_batch(input, target, mask=mask, loss=loss), reduction)

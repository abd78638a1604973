"""The loss from probabilities, for those who have no logits."""

import torch
from torch import Tensor

from .. import formula
from .._checks import check_pair, explain_nan, refuse
from ..kernels import is_traced
from ..kernels.contract import target_slack, working_dtype


def log_loss(probability: Tensor | float, target: Tensor | float) -> Tensor:
    """L(ŷ, y) = −[y·log ŷ + (1 − y)·log(1 − ŷ)] for each example, with no clamp.

    A certain prediction costs 0 if it is right and infinity if it is wrong. Prefer `bce_cost` where you
    have logits: in float32, σ(z) is exactly 1 from z = 17 on. Values outside [0, 1] are treated as there.
    """
    if isinstance(probability, int | float):
        probability = torch.tensor(probability, dtype=torch.float64)
    if isinstance(target, int | float):
        target = torch.full_like(probability, target)
    check_pair("probability", probability, target)
    dtype = working_dtype(probability.dtype)
    p = probability.to(dtype)
    y = target.to(dtype)
    can_look = p.is_cpu and not is_traced(p, y)
    if can_look and _is_interior(p.detach(), y.detach()):
        return -torch.lerp(torch.log1p(-p), p.log(), y)
    positive, negative = formula.label_masses(y, target_slack(target.dtype, dtype))
    # Where 0 meets log 0, take the log of 1 instead, so that the gradient is the limit too.
    log_p = torch.where((positive == 0) & (p == 0), 1.0, p).log()
    log_complement = torch.where((negative == 0) & (p == 1), 0.0, -p).log1p()
    losses = 0.0 - positive * log_p - negative * log_complement
    if can_look and (total := losses.detach().sum()).isnan():
        refuse("probability", p, (p < 0) | (p > 1), "lie in [0, 1]")
        explain_nan(total, target, dtype)
    return losses


def _is_interior(p: Tensor, y: Tensor) -> bool:
    """Whether no value needs a limit or an error, which take most of the time."""
    if not p.numel():
        return False
    (low, high), (least, most) = p.aminmax(), y.aminmax()
    return low.item() > 0 and high.item() < 1 and least.item() >= 0 and most.item() <= 1

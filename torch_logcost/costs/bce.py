"""Binary cross-entropy from logits: the autograd Function, and the function that users call."""

from typing import Any

import torch
from torch import Tensor

from .. import formula
from .._checks import check_options, checked_batch, explain_nan, refuse
from .._torch_internals import any_requires_grad, direct_apply, retains_graph
from ..kernels import backend_for, is_traced
from ..kernels.contract import Batch, Loss, working_dtype
from ..kernels.layout import with_huge_pages
from .compiled import operator_cost, suits_operator
from .reduction import is_last_use_by_one, is_ordinary_backward, kernel_cost, plain_cost, plain_slopes

_PLAIN_LOSS = Loss()


def bce_cost(
    input: Tensor,
    target: Tensor | float,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | float | None = None,
    mask: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.binary_cross_entropy_with_logits`, exact in both tails and in one pass over memory.

    With y = target·(1 − label_smoothing) + label_smoothing / 2, each element's loss is

        weight · (pos_weight · y · softplus(−input) + (1 − y) · softplus(input))

    Args:
        input: logits of any shape.
        target: a number, or the same shape in float, integer or bool; in [0, 1]. Where it has weight, any other
            value raises ValueError on the CPU, and gives NaN on other devices and under compilers and transforms.
        weight: multiplies each loss; broadcast to the input's shape.
        pos_weight: multiplies the positive side of each loss; a number, or broadcast like `weight`.
        reduction: "mean" over the unmasked elements (0 if there are none), "sum" or "none".
        mask: bool or integer, broadcast to the input's shape. Where it is 0 an element counts nowhere.
        label_smoothing: in [0, 1]; how far each target moves towards a half.

    Returns:
        The losses, or their sum or mean, in the input's dtype but at least float32.

    >>> bce_cost(torch.tensor([-15.0]), torch.tensor([0]))  # torch's own gives 0
    tensor(3.0590e-07)
    """
    check_options(reduction, label_smoothing)
    loss = Loss(smoothing=float(label_smoothing)) if label_smoothing else _PLAIN_LOSS
    return batch_cost(checked_batch(input, target, weight, pos_weight, mask, loss), reduction)


def batch_cost(batch: Batch, reduction: str) -> Tensor:
    """Any of the elementwise losses, by the fastest route that whatever is watching can differentiate."""
    logits, target, weight, pos_weight, mask, loss = batch
    if is_traced(logits, target, weight, pos_weight, mask):
        return operator_cost(batch, reduction) if suits_operator(batch) else plain_cost(batch, reduction)
    if not (torch.is_grad_enabled() and (logits.requires_grad or any_requires_grad(target, weight, pos_weight))):
        return _checked_cost(batch, reduction, None)[0]
    if target.requires_grad and loss._replace(smoothing=None) != _PLAIN_LOSS:  # `_label_gradients` is for BCE alone
        cost = plain_cost(batch, reduction)
        if cost.is_cpu and cost.isnan().any():
            _explain_nan(batch)
        return cost
    if weight is pos_weight is None:
        return _record(logits, target, (batch, reduction))
    return _record(logits, target, (batch, reduction), weight, pos_weight)


class BCECost(torch.autograd.Function):
    """The cost as an autograd Function: `BCECost.apply(logits, target)`. Under `torch.func`, use `bce_cost`.

    Args:
        logits: of any shape.
        target: as for `bce_cost`.

    Returns:
        The mean loss. Its gradient in each logit is (σ(z) − y) / m.

    >>> z = torch.zeros(2, requires_grad=True)
    >>> BCECost.apply(z, torch.tensor([1.0, 0.0])).backward()
    >>> z.grad
    tensor([-0.2500,  0.2500])
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, checked: Any = None, *weights: Any) -> Tensor:
        # `batch_cost` adds its checked batch with the reduction, and then both weights, for autograd to see.
        batch, reduction = checked or (checked_batch(logits, target), "mean")
        slopes = None
        scale: Tensor | float
        if not checked and is_traced(logits, batch.target):
            cost, scale = plain_cost(batch, reduction), 1 / max(logits.numel(), 1)
        else:
            # With no reduction, saving the slopes trades arithmetic for memory traffic: a gain on a CPU only.
            if ctx.needs_input_grad[0] and (reduction != "none" or (logits.is_cpu and logits.itemsize >= 4)):
                slopes = with_huge_pages(torch.empty_like(logits))
            cost, scale = _checked_cost(batch, reduction, slopes)
        ctx.save_for_backward(slopes, logits, batch.target, batch.weight, batch.pos_weight, batch.mask)
        ctx.state = batch.loss, scale
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        # The usual case. Once autograd drops its own reference, it keeps the buffer as the gradient uncopied.
        if saved[0] is not None and needs.count(True) == 1 and is_last_use_by_one(upstream):
            return saved[0], None, None, None, None
        (slopes, *tensors), (loss, scale) = saved, ctx.state
        batch = Batch._make((*tensors, loss))
        if is_traced(slopes, *tensors) or not is_ordinary_backward(upstream):
            slopes = plain_slopes(batch) * (upstream * scale) if needs[0] else None
        elif slopes is not None:
            slopes = slopes.clone() if retains_graph() else slopes
            backend_for(slopes).rescale(batch, scale, upstream, slopes)
        elif needs[0]:
            slopes = with_huge_pages(torch.empty_like(batch.logits))
            backend_for(slopes).elementwise(batch, upstream if upstream.dim() else upstream * scale, None, slopes)
        if True not in needs[1:]:
            return slopes, None, None, None, None
        in_target, *in_weights = _label_gradients(batch, upstream * scale, needs[1], *needs[3:])
        return slopes, in_target, None, *in_weights


_record = direct_apply(BCECost)


def _checked_cost(batch: Batch, reduction: str, slopes: Tensor | None) -> tuple[Tensor, Tensor | float]:
    cost, scale, total = kernel_cost(batch, reduction, slopes)
    if cost.is_cpu and total != total:  # elsewhere, looking would wait for the device
        _explain_nan(batch)
    return cost, scale


def _explain_nan(batch: Batch) -> None:
    if batch.loss.of_probability is not None:
        refuse("probability", batch.logits, (batch.logits < 0) | (batch.logits > 1), "lie in [0, 1]")
    explain_nan(batch.target, batch.logits.dtype, batch.mask, batch.weight)


def _label_gradients(
    batch: Batch, upstream: Tensor, of_target: bool, of_weight: bool = False, of_pos_weight: bool = False
) -> list[Tensor | None]:
    """Gradients in target, weight and pos_weight. The loss is linear in each, so each is itself a loss."""
    logits, target, weight, pos_weight, mask, loss = batch
    smoothing, dtype = loss.smoothing or 0.0, working_dtype(logits.dtype)
    upstream = upstream.to(dtype)

    def losses(labels: Tensor, pos_weight: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        return bce_cost(logits, labels, reduction="none", pos_weight=pos_weight, mask=mask, label_smoothing=smoothing)

    gradients: list[Any] = [None] * 3
    weighted = upstream if weight is None else upstream * weight.to(dtype)
    if pos_weight is not None:
        if_positive = losses(logits.new_ones(()).expand(logits.shape))
    if of_target:
        difference = -logits if pos_weight is None else (pos_weight.to(dtype) - 1) * if_positive - logits
        gradients[0] = difference.to(dtype) * (weighted * (1 - smoothing))
    if of_weight:
        gradients[1] = upstream * losses(target, pos_weight, smoothing)
    if of_pos_weight:
        gradients[2] = weighted * if_positive * (target.to(dtype) * (1 - smoothing) + smoothing / 2)
    # Autograd sums each over the dimensions that were broadcast, and casts it to its input's dtype.
    return [None if gradient is None else formula.unless_masked(gradient, mask) for gradient in gradients]

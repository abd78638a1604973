"""Binary cross-entropy from logits: the autograd Function, and the function that users call."""

from typing import Any

import torch
from torch import Tensor

from .. import formula
from .._checks import check_options, checked_batch, explain_nan
from .._torch_internals import any_requires_grad, direct_apply
from ..kernels import backend_for, is_traced
from ..kernels.contract import Batch, working_dtype
from ..kernels.layout import with_huge_pages
from .compiled import operator_cost, suits_operator
from .reduction import is_ordinary_backward, kernel_cost, plain_cost, plain_slopes


def bce_cost(
    input: Tensor,
    target: Tensor,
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
        input: logits of any shape. The result has their dtype, but at least float32.
        target: the same shape, in [0, 1]; float, integer or bool. Any other value raises
            ValueError on the CPU, and gives NaN on other devices and under compilers and transforms.
        weight, pos_weight: broadcast to the input's shape.
        reduction: "mean" over the unmasked elements (0 if there are none), "sum" or "none".
        mask: bool or integer, broadcast to the input's shape. Where it is 0 an element counts nowhere.
    """
    check_options(reduction, label_smoothing)
    batch = checked_batch(input, target, weight, pos_weight, mask, label_smoothing)
    tensors = batch[:5]
    if is_traced(*tensors):
        return operator_cost(batch, reduction) if suits_operator(batch) else plain_cost(batch, reduction)
    if torch.is_grad_enabled() and (input.requires_grad or any_requires_grad(*tensors)):
        return _record(*tensors[:4], batch, reduction)
    return _checked_cost(batch, reduction, None)[0]


class BCECost(torch.autograd.Function):
    """`BCECost.apply(logits, target)` is the mean loss. Under `torch.func` it raises: use `bce_cost`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, *checked: Any) -> Tensor:
        # `bce_cost` adds both weights, for autograd to see, then its whole checked batch and the reduction.
        batch, reduction = checked[2:] if checked else (checked_batch(logits, target), "mean")
        ctx.save_for_backward(*batch[:5])
        slopes = None
        scale: Tensor | float
        if not checked and is_traced(logits, target):
            cost, scale = plain_cost(batch, reduction), 1 / max(logits.numel(), 1)
        else:
            # With no reduction, saving the slopes trades arithmetic for memory traffic: a gain on a CPU only.
            if ctx.needs_input_grad[0] and (reduction != "none" or (logits.is_cpu and logits.itemsize >= 4)):
                slopes = with_huge_pages(torch.empty_like(logits))
            cost, scale = _checked_cost(batch, reduction, slopes)
        ctx.state = batch.smoothing, scale, slopes
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        smoothing, scale, slopes = ctx.state
        batch, needs = Batch._make((*ctx.saved_tensors, smoothing)), ctx.needs_input_grad
        if not is_ordinary_backward(upstream):
            slopes = plain_slopes(batch) * (upstream * scale) if needs[0] else None
        elif slopes is not None:
            # Giving the buffer away lets autograd keep it uncopied. A second backward makes a new one.
            ctx.state = smoothing, scale, None
            backend_for(slopes).rescale(batch, scale, upstream, slopes)
        elif needs[0]:
            slopes = with_huge_pages(torch.empty_like(batch.logits))
            backend_for(slopes).elementwise(batch, upstream if upstream.dim() else upstream * scale, None, slopes)
        if True not in needs[1:]:
            return slopes, None, None, None, None, None
        return slopes, *_label_gradients(batch, upstream * scale, needs), None, None


_record = direct_apply(BCECost)


def _checked_cost(batch: Batch, reduction: str, slopes: Tensor | None) -> tuple[Tensor, Tensor | float]:
    cost, scale, total = kernel_cost(batch, reduction, slopes)
    explain_nan(total, batch.target, batch.logits.dtype, batch.mask)
    return cost, scale


def _label_gradients(batch: Batch, upstream: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Gradients in target, weight and pos_weight. The loss is linear in each, so each is itself a loss."""
    logits, target, weight, pos_weight, mask, smoothing = batch
    smoothing, dtype = smoothing or 0.0, working_dtype(logits.dtype)
    upstream = upstream.to(dtype)

    def losses(labels: Tensor, pos_weight: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        return bce_cost(logits, labels, reduction="none", pos_weight=pos_weight, mask=mask, label_smoothing=smoothing)

    gradients: list[Any] = [None] * 3
    weighted = upstream if weight is None else upstream * weight.to(dtype)
    if pos_weight is not None:
        if_positive = losses(logits.new_ones(()).expand(logits.shape))
    if needs[1]:
        difference = -logits if pos_weight is None else (pos_weight.to(dtype) - 1) * if_positive - logits
        gradients[0] = difference.to(dtype) * (weighted * (1 - smoothing))
    if needs[2]:
        gradients[1] = upstream * losses(target, pos_weight, smoothing)
    if needs[3]:
        gradients[2] = weighted * if_positive * (target.to(dtype) * (1 - smoothing) + smoothing / 2)
    # Autograd sums each over the dimensions that were broadcast, and casts it to its input's dtype.
    return [None if gradient is None else formula.unless_masked(gradient, mask) for gradient in gradients]

"""Binary cross-entropy from logits: the autograd Function, and the function that users call."""

from typing import Any

import torch
from torch import Tensor

from . import formula
from .arguments import check_options, checked_batch, explain_nan
from .kernels import backend_for, is_traced, torch_ops
from .kernels.contract import Batch, working_dtype
from .kernels.layout import with_huge_pages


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
    _, _, weight, pos_weight, mask, _ = batch
    if is_traced(input, target, weight, pos_weight, mask):
        return _plain_cost(batch, reduction)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*batch):
        return _record(*batch, reduction)
    return _kernel_cost(batch, reduction, None)[0]


class BCECost(torch.autograd.Function):
    """`BCECost.apply(logits, target)` is the mean loss. Under `torch.func` it raises: use `bce_cost`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, *checked: Any) -> Tensor:
        if checked:
            weight, pos_weight, mask, smoothing, reduction = checked
            batch, traced = Batch(logits, target, weight, pos_weight, mask, smoothing), False
        else:
            batch, reduction, traced = checked_batch(logits, target), "mean", is_traced(logits, target)
        ctx.save_for_backward(*batch[:5])
        slopes, scale = None, 1 / max(logits.numel(), 1) if traced else 1.0
        if traced:
            cost = _plain_cost(batch, reduction)
        else:
            if reduction != "none" and ctx.needs_input_grad[0]:
                slopes = with_huge_pages(torch.empty_like(logits))
            cost, scale = _kernel_cost(batch, reduction, slopes)
        ctx.smoothing, ctx.scale, ctx.slopes = batch.smoothing, scale, slopes
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        batch = Batch(*ctx.saved_tensors, ctx.smoothing)
        needs = ctx.needs_input_grad
        slopes = None
        if needs[0]:
            # `is_grads_batched` hands in an upstream with no memory of its own.
            if torch.is_grad_enabled() or is_traced(upstream, batch.logits) or not torch._C._has_storage(upstream):
                slopes = formula.slope(*torch_ops.terms(batch)) * (upstream * ctx.scale)
            elif ctx.slopes is not None:
                # Giving the buffer away lets autograd keep it uncopied. A second backward makes a new one.
                slopes, ctx.slopes = ctx.slopes, None
                backend_for(slopes).rescale(batch, ctx.scale, upstream, slopes)
            else:
                slopes = with_huge_pages(torch.empty_like(batch.logits))
                scale = upstream if upstream.dim() else upstream * ctx.scale
                backend_for(slopes).elementwise(batch, scale, None, slopes)
        others = _label_gradients(batch, upstream * ctx.scale, needs) if any(needs[1:4]) else [None] * 3
        return (slopes, *others, None, None, None)[: len(needs)]


# What `Function.apply` comes to when no transform is active, which `is_traced` has settled.
_record = super(torch.autograd.Function, BCECost).apply  # type: ignore[misc]


def _plain_cost(batch: Batch, reduction: str) -> Tensor:
    losses = formula.loss(*torch_ops.terms(batch))
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if batch.mask is None:
        return losses.sum() / torch.sym_max(losses.numel(), 1)
    return losses.sum() / batch.mask.expand(losses.shape).sum().clamp(min=1)


def _kernel_cost(batch: Batch, reduction: str, slopes: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """The reduced loss, and the factor that the reduction puts on each element."""
    logits, mask = batch.logits, batch.mask
    backend, dtype = backend_for(logits), working_dtype(logits.dtype)
    scale: Tensor | float = 1.0
    if reduction == "mean":
        scale = 1 / (logits.numel() or 1)
        if mask is not None and mask.numel():
            kept = backend.add_up(mask)
            scale = scale * mask.numel() / (kept + (kept == 0))
    losses = with_huge_pages(torch.empty_like(logits, dtype=dtype)) if reduction == "none" else None
    total = backend.elementwise(batch, scale, losses, slopes)
    explain_nan(total, batch.target, dtype, mask)
    return as_scalar(total * scale, dtype) if losses is None else losses, scale


def as_scalar(value: Tensor | float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device="cpu") if isinstance(value, float) else value.to(dtype)  # type: ignore[union-attr]


def _label_gradients(batch: Batch, upstream: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    """Gradients in target, weight and pos_weight. The loss is linear in each, so each is itself a loss."""
    logits, target, weight, pos_weight, mask, smoothing = batch
    smoothing = smoothing or 0.0

    def losses(labels: Tensor, pos_weight: Tensor | None = None, smoothing: float = 0.0) -> Tensor:
        return bce_cost(logits, labels, reduction="none", pos_weight=pos_weight, mask=mask, label_smoothing=smoothing)

    gradients: list[Any] = [None] * 3
    weighted = upstream if weight is None else upstream * weight
    if pos_weight is not None:
        if_positive = losses(logits.new_ones(()).expand(logits.shape))
    if needs[1]:
        difference = -logits if pos_weight is None else (pos_weight - 1) * if_positive - logits
        gradients[0] = difference.to(upstream.dtype) * (weighted * (1 - smoothing))
    if needs[2]:
        gradients[1] = upstream * losses(target, pos_weight, smoothing)
    if needs[3]:
        gradients[2] = weighted * if_positive * (target.to(upstream.dtype) * (1 - smoothing) + smoothing / 2)
    # Autograd sums each over the dimensions that were broadcast, and casts it to its input's dtype.
    return [None if gradient is None else formula.unless_masked(gradient, mask) for gradient in gradients]

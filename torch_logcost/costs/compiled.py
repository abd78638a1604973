"""The CPU kernel as an operator that `torch.compile` calls, since Inductor's own code is several times slower."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import require_memory
from .._torch_internals import is_exporting, is_transformed
from ..kernels.contract import Batch, Loss, working_dtype
from ..kernels.layout import with_huge_pages
from .reduction import kernel_cost, plain_count, plain_slopes

WORTH_A_CALL = 2**14  # elements; with fewer, the call to an operator costs more than Inductor's slower code


def may_call_operator(*tensors: Tensor | None) -> bool:
    """Not for export, whose graph must run without this package, nor where more than reverse mode is asked."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not is_exporting()
        and not is_transformed()
        and all(tensor is None or type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
    )


def suits_operator(batch: Batch) -> bool:
    labels = batch.target, batch.weight, batch.pos_weight
    return (
        may_call_operator(batch.logits, *labels, batch.mask)
        and batch.logits.device.type == "cpu"
        and not any(tensor is not None and tensor.requires_grad for tensor in labels)
        and batch.logits.numel() >= WORTH_A_CALL
    )


def operator_cost(batch: Batch, reduction: str) -> Tensor:
    *tensors, loss = batch
    return _cost_and_slopes(*tensors, *loss, reduction, torch.is_grad_enabled() and batch.logits.requires_grad)[0]


def _empty_slopes(logits: Tensor, wanted: bool) -> Tensor:
    return torch.empty_like(logits, dtype=working_dtype(logits.dtype)) if wanted else logits.new_empty(0)


@torch.library.custom_op("torch_logcost::cost_and_slopes", mutates_args=(), device_types="cpu")
def _cost_and_slopes(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    mask: Tensor | None,
    smoothing: float | None,
    alpha: float | None,
    gamma: float | None,
    of_probability: float | None,
    reduction: str,
    differentiate: bool,
) -> tuple[Tensor, Tensor]:
    batch = Batch(logits, target, weight, pos_weight, mask, Loss(smoothing, alpha, gamma, of_probability))
    require_memory(logits, target, weight, pos_weight, mask)
    slopes = with_huge_pages(_empty_slopes(logits, differentiate))
    return kernel_cost(batch, reduction, slopes if differentiate else None)[0], slopes


@_cost_and_slopes.register_fake
def _shapes(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, reduction, differentiate = rest
    cost = torch.empty_like(logits) if reduction == "none" else logits.new_empty(())
    return cost.to(working_dtype(logits.dtype)), _empty_slopes(logits, differentiate)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, weight, pos_weight, mask, *options, reduction, _ = inputs
    ctx.save_for_backward(output[1], logits, target, weight, pos_weight, mask)
    ctx.mark_non_differentiable(output[1])
    ctx.loss, ctx.reduction = Loss(*options), reduction


def _backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    slopes, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled():  # the saved slopes are constants, whose own derivative would be a silent zero
        batch = Batch._make([*tensors, ctx.loss])
        slopes = plain_slopes(batch) / (plain_count(batch) if ctx.reduction == "mean" else 1)
    return slopes * upstream, *[None] * 10


_cost_and_slopes.register_autograd(_backward, setup_context=_save)

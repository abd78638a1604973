"""Checks that turn bad arguments into errors that name what was passed."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kernels.contract import Batch, target_slack, working_dtype

REDUCTIONS = ("mean", "sum", "none")


def check_options(reduction: str, label_smoothing: float) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], but is {label_smoothing!r}")


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if value.dtype.is_complex:
        raise TypeError(f"{name} must be real, but is {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other arguments are on {device}")


def check_pair(name: str, scores: Tensor, target: Tensor) -> None:
    check_tensor(name, scores)
    check_tensor("target", target, scores.device)
    if not scores.dtype.is_floating_point:
        raise TypeError(f"{name} must be floating point, but is {scores.dtype}; are the arguments swapped?")
    if target.shape != scores.shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)} and {name} has shape {tuple(scores.shape)}; they must be equal"
        )
    if scores.layout is not torch.strided or target.layout is not torch.strided:
        raise TypeError(f"{name} and target must be dense, but are {scores.layout} and {target.layout}")


def checked_batch(
    logits: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, mask: Any = None, smoothing: float = 0.0
) -> Batch:
    check_pair("input", logits, target)
    if weight is not None:
        weight = _broadcastable("weight", weight, logits)
    if pos_weight is not None:
        if isinstance(pos_weight, Real):
            pos_weight = logits.new_full((), pos_weight, dtype=working_dtype(logits.dtype))  # type: ignore[arg-type]
        pos_weight = _broadcastable("pos_weight", pos_weight, logits)
    if mask is not None:
        mask = _broadcastable("mask", mask, logits)
        if mask.dtype.is_floating_point:
            raise TypeError(f"mask must be bool or integer, but is {mask.dtype}; pass mask.bool(), or use weight")
        mask = mask.bool()
    return Batch(logits, target, weight, pos_weight, mask, float(smoothing) if smoothing else None)


def _broadcastable(name: str, value: Tensor, logits: Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.dim() == 0 and value.is_cpu:  # torch takes these on any device
        value = value.to(logits.device, non_blocking=True)
    check_tensor(name, value, logits.device)
    sizes = zip(value.shape[::-1], logits.shape[::-1], strict=False)
    if value.dim() > logits.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to the input's {tuple(logits.shape)}"
        )
    return value


def refuse(name: str, values: Tensor, bad: Tensor, rule: str, first_row: int = 0) -> None:
    """Raises for the first of `values` that `bad` marks, if there is one."""
    if bad.any():
        place = [int(i) for i in np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)]
        index = [place[0] + first_row, *place[1:]] if place else ""
        raise ValueError(f"{name} must {rule}, but {name}{index} is {values[tuple(place)].item():.9g}")


def explain_nan(total: Tensor | float, target: Tensor, dtype: torch.dtype, mask: Tensor | None = None) -> None:
    """Kernels turn a target outside [0, 1] into NaN. On the CPU, where looking costs no sync, say so."""
    if target.is_cpu and total != total:
        slack, values = target_slack(target.dtype, dtype), target.to(working_dtype(dtype))
        outside = (values < -slack) | (values > 1 + slack)
        refuse("target", values, outside if mask is None else outside & mask, "lie in [0, 1]")

"""Checks that turn bad arguments into errors that name what was passed."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .kernels.contract import Batch, Loss, target_slack, working_dtype

_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
NUMBER: Any = (float, int, np.bool_, Real)  # the abstract class is slow to test, so it comes last
REDUCTIONS = ("mean", "sum", "none")


def check_options(reduction: str, label_smoothing: float = 0.0) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1], but is {label_smoothing!r}")


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if (dtype := value.dtype).is_complex:
        raise TypeError(f"{name} must be real, but is {dtype}")
    if dtype.is_floating_point and dtype not in _FLOATS:
        raise TypeError(f"{name} is {dtype}, in which torch has no arithmetic; convert it to bfloat16 or wider")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other arguments are on {device}")


def checked_batch(
    logits: Any,
    target: Any,
    weight: Any = None,
    pos_weight: Any = None,
    mask: Any = None,
    loss: Loss = Loss(),  # noqa: B008
    name: str = "input",
) -> Batch:
    # The usual case in one test, since on small inputs these checks are much of the time.
    if not (
        type(logits) is type(target) is Tensor
        and logits.dtype is target.dtype
        and logits.dtype in _FLOATS
        and logits.shape == target.shape
        and logits.device == target.device
        and logits.layout is target.layout is torch.strided
    ):
        target = _checked_target(name, logits, target)
    if weight is not None:
        weight = _broadcastable("weight", weight, logits.shape, logits.device)
    if pos_weight is not None:
        pos_weight = checked_pos_weight(pos_weight, logits.shape, logits)
    if mask is not None:
        mask = checked_mask(mask, logits.shape, logits.device).bool()
    return Batch(logits, target, weight, pos_weight, mask, loss)


def _checked_target(name: str, logits: Tensor, target: Any) -> Tensor:
    check_tensor(name, logits)
    if not logits.dtype.is_floating_point:
        raise TypeError(f"{name} must be floating point, but is {logits.dtype}; are the arguments swapped?")
    if isinstance(target, NUMBER):
        target = _as_scalar(target, logits).expand(logits.shape)
    check_tensor("target", target, logits.device)
    if target.shape != logits.shape:
        raise ValueError(
            f"target has shape {tuple(target.shape)} and {name} has shape {tuple(logits.shape)}; they must be equal"
        )
    if logits.layout is not torch.strided or target.layout is not torch.strided:
        raise TypeError(f"{name} and target must be dense, but are {logits.layout} and {target.layout}")
    return target


def checked_pos_weight(pos_weight: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if isinstance(pos_weight, NUMBER):
        return _as_scalar(pos_weight, like)
    return _broadcastable("pos_weight", pos_weight, shape, like.device)


def checked_mask(mask: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    mask = _broadcastable("mask", mask, shape, device)
    if mask.dtype.is_floating_point:
        raise TypeError(f"mask must be bool or integer, but is {mask.dtype}; pass mask.bool(), or use a weight")
    return mask


def _as_scalar(number: Any, like: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # only as a factor may it change without a new compilation
        return like.new_ones((), dtype=working_dtype(like.dtype)) * number
    return like.new_full((), number, dtype=working_dtype(like.dtype))


def _broadcastable(name: str, value: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and value.dim() == 0 and value.is_cpu and device.type != "cpu":
        # torch takes these on any device. As a factor it travels with the launch; a copy would break graph capture.
        value = torch.ones((), dtype=value.dtype, device=device) * value
    check_tensor(name, value, device)
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be dense, but is {value.layout}")
    sizes = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.dim() > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, which does not broadcast to the logits' {tuple(shape)}"
        )
    return value


def refuse(name: str, values: Tensor, bad: Tensor, rule: str, first_row: int = 0) -> None:
    """Raises for the first of `values` that `bad` marks, if there is one."""
    if bad.any():
        place = [int(i) for i in np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)]
        index = [place[0] + first_row, *place[1:]] if place else ""
        raise ValueError(f"{name} must {rule}, but {name}{index} is {values[tuple(place)].item():.9g}")


def explain_nan(target: Tensor, dtype: torch.dtype, *counted: Tensor | None) -> None:
    """Kernels turn a target outside [0, 1] into NaN. Says so, unless a mask or weight in `counted` is 0 there."""
    slack, values = target_slack(target.dtype, dtype), target.to(working_dtype(dtype))
    outside = (values < -slack) | (values > 1 + slack)
    for factor in counted:
        outside = outside if factor is None else outside & (factor != 0)
    refuse("target", values, outside, "lie in [0, 1]")

"""Copies between the host and a card. Each wait leaves the card idle, so results stay there and come back together."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Sums: TypeAlias = Any  # a tensor on a card; on the CPU a NumPy array, whose arithmetic costs less to call


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """With no wait: CUDA has taken a copy of ordinary memory by the time that this returns."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def to_host(*values: Tensor | np.ndarray) -> list[np.ndarray]:
    """In one wait: a stream's copies keep their order, so only the last need block."""
    on_card = [place for place, each in enumerate(values) if isinstance(each, Tensor) and each.is_cuda and each.numel()]
    copies = [
        each.to("cpu", non_blocking=place in on_card[:-1]) if isinstance(each, Tensor) and not each.is_cpu else each
        for place, each in enumerate(values)
    ]
    return [each.numpy() if isinstance(each, Tensor) else each for each in copies]


def stacked(sums: list[Sums]) -> Sums:
    return np.stack(sums) if isinstance(sums[0], np.ndarray) else torch.stack(sums)


def fetched(sums: Sums) -> np.ndarray:
    return sums if isinstance(sums, np.ndarray) else sums.cpu().numpy()


def appended(values: Tensor, last: Any) -> Sums:
    """In float64, with one more entry along the last axis."""
    if not values.is_cpu:
        return torch.cat([values.double(), last.double()[..., None]], -1)
    sums = np.empty((*values.shape[:-1], values.shape[-1] + 1))
    sums[..., :-1], sums[..., -1] = values.numpy(), last.numpy() if isinstance(last, Tensor) else last
    return sums

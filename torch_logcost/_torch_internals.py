"""Every private torch name that the package uses. Check these first when torch's range is widened."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _any_requires_grad as any_requires_grad
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C import _has_storage as has_storage
from torch._C._autograd import _get_current_graph_task_keep_graph as retains_graph
from torch.autograd import forward_ad

__all__ = [
    "LIBRARY",
    "any_requires_grad",
    "direct_apply",
    "has_storage",
    "is_exporting",
    "is_transformed",
    "is_watched",
    "is_zero_tensor",
    "retains_graph",
    "served_devices",
    "stored_indices",
    "version",
]

# Where torch's C interface is found. Windows does not search a library's dependencies for a symbol.
LIBRARY = "torch_cpu.dll" if os.name == "nt" else torch._C.__file__
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a transform, a dispatch mode or the JIT tracer sees each operation."""
    return is_transformed() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes the public function for true. By 2.16 the flag is gone."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Zeros with no memory behind them, which some of torch's derivatives give."""
    return tensor._is_zerotensor()


def stored_indices(coo: torch.Tensor) -> torch.Tensor:
    return coo._indices()  # the public method needs a coalesced matrix


def served_devices(group: Any) -> list[str]:
    """The types of device whose tensors a process group takes."""
    return [device.type for device in group._device_types]


def version(tensor: torch.Tensor) -> int | None:
    """It changes with each write in place. Inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """What `function.apply` comes to when no transform is active, without the time it takes to find that out."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

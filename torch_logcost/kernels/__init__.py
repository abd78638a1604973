"""Picks the back end for a tensor. A compiled one loads at its first use, and gives way to torch ops if it fails."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._arrays import has_own_memory
from .._torch_internals import is_watched
from . import torch_ops
from .contract import Backend, KernelError

_OPERATIONS = [name for name in vars(Backend) if not name.startswith("_")]
_TUNED = {"cpu": "cpu", "cuda": "gpu"}
_PLAIN = (Tensor, torch.nn.Parameter)
_chosen: dict[str | torch.device, Backend] = {}  # for "cpu", and for each other device


def backend_for(tensor: Tensor) -> Backend:
    key = "cpu" if tensor.is_cpu else tensor.device
    return _chosen.get(key) or _load(key)


def _load(key: str | torch.device) -> Backend:
    device = torch.device(key)
    backend = _Fallible(device)
    try:
        if device.type in _TUNED:
            tuned = importlib.import_module(f"{__name__}.{_TUNED[device.type]}")
            if tuned.is_usable(device):
                backend.use(tuned)
    except Exception as error:  # a broken install can raise anything
        if _chosen.setdefault(key, cast(Backend, backend)) is backend:
            backend.warn(error)
    return _chosen.setdefault(key, cast(Backend, backend))


class _Fallible:
    """Has a back end's operations as attributes: torch ops', or a tuned one's until one of its kernels fails."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._use_torch_ops()

    def use(self, tuned: Any) -> None:
        self._is_tuned = True
        vars(self).update({name: self._guarded(name, getattr(tuned, name)) for name in _OPERATIONS})

    def warn(self, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"torch_logcost cannot use its {self._device} kernels, and falls back on torch ops"
        warnings.warn(f"{message}, which are as exact but slower. The cause: {cause}", stacklevel=1)

    def _use_torch_ops(self) -> None:
        self._is_tuned = False
        vars(self).update({name: getattr(torch_ops, name) for name in _OPERATIONS})

    def _guarded(self, name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            try:
                return operation(*arguments)
            except KernelError as error:
                if self._is_tuned:
                    self._use_torch_ops()
                    self.warn(error.__cause__ or error)
            return getattr(torch_ops, name)(*arguments)

        return guarded


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether only plain torch ops will do: more than eager reverse mode is watching, or a tensor is not plain memory.

    Compilers, `torch.func` and forward mode would skip a Function's backward, or cannot see into a kernel.
    """
    if is_compiling() or is_watched():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or not has_own_memory(tensor) or tensor.is_neg()):
            return True
    return False

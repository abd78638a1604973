"""Picks the back end for a tensor. The compiled ones load at their first use."""

import importlib
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch_internals import is_watched
from . import torch_ops
from .contract import Backend

_TUNED = {"cpu": ("cpu", "numba"), "cuda": ("gpu", "triton")}
_PLAIN = (Tensor, torch.nn.Parameter)
_chosen: dict[str, Backend] = {}


def backend_for(tensor: Tensor) -> Backend:
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    return _chosen.get(device_type) or _chosen.setdefault(device_type, _load(device_type))


def _load(device_type: str) -> Backend:
    if device_type in _TUNED:
        package, compiler = _TUNED[device_type]
        try:
            importlib.import_module(compiler)
        except ImportError:
            return cast(Backend, torch_ops)
        tuned = importlib.import_module(f"{__name__}.{package}")
        if tuned.is_usable():
            return cast(Backend, tuned)
    return cast(Backend, torch_ops)


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether something other than eager reverse mode is watching, and so must see plain torch ops.

    Compilers, `torch.func` and forward mode would skip a Function's backward, or cannot see into a kernel.
    """
    if is_compiling() or is_watched():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()):
            return True
    return False

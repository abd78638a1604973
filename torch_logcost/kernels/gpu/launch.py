"""Starts a Triton kernel on a tensor's own device, on that device's current stream."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..contract import working_dtype


def launch(kernel: Any, programs: int, like: Tensor, *arguments: Any, **constants: Any) -> None:
    dtype = tl.float64 if working_dtype(like.dtype) == torch.float64 else tl.float32
    if programs:
        with torch.cuda.device_of(like):
            kernel[(programs,)](*arguments, DTYPE=dtype, **constants)

"""Starts a Triton kernel on a tensor's own device, on that device's current stream."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..contract import KernelError, working_dtype


def launch(kernel: Any, grid: tuple[int, ...], like: Tensor, *arguments: Any, **constants: Any) -> None:
    dtype = tl.float64 if working_dtype(like.dtype) == torch.float64 else tl.float32
    try:
        if all(grid):
            with torch.cuda.device_of(like):
                kernel[grid](*arguments, DTYPE=dtype, enable_fp_fusion=True, **constants)
    except Exception as error:  # the C compiler, ptxas and the driver each fail in their own way
        raise KernelError from error

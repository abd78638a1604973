"""Memory layout: how outputs are backed, and how a kernel that walks one in order finds each input."""

import ctypes
import functools
import mmap
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

HUGE_PAGE = 2**21


class Strided(NamedTuple):
    """Element i lies at (i % inner)·step + (i // inner % middle)·middle_step + (i // inner // middle)·outer_step."""

    data: Any
    inner: int
    step: int
    middle: int
    middle_step: int
    outer_step: int


def walk(operand: Any, output: Tensor) -> Any:
    """`operand` in the memory order of the dense `output`: a tensor if it runs flat, else a `Strided`.

    What is not a tensor stays as it is.
    """
    if not isinstance(operand, Tensor) or (operand.stride() == output.stride() and operand.shape == output.shape):
        return operand
    operand = operand.expand(output.shape)
    fastest_first = sorted(range(output.dim()), key=output.stride().__getitem__)
    runs: list[tuple[int, int]] = []
    for dim in fastest_first:
        size, step = operand.shape[dim], operand.stride(dim)
        if size > 1 and runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size > 1:
            runs.append((size, step))
    if len(runs) > 3:
        return operand.permute(fastest_first[::-1]).contiguous()
    if not runs or (len(runs) == 1 and runs[0][1] == 1):
        return operand
    inner, middle, outer = [*runs, (1, 0), (1, 0)][:3]
    return Strided(operand, *inner, *middle, outer[1])


def output_order(logits: Tensor, losses: Tensor | None, slopes: Tensor | None) -> Tensor:
    """A tensor with the outputs' layout, also where no output is wanted."""
    if slopes is not None:
        return slopes
    if losses is not None:
        return losses
    return logits if logits.is_contiguous() else torch.empty_like(logits, device="meta")


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to back a large new tensor with huge pages: faults on small ones cost more than the kernel."""
    if fresh.nbytes >= 2 * HUGE_PAGE and fresh.is_cpu and sys.platform == "linux":
        start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return fresh


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

"""Memory layout: how outputs are backed, and how a kernel that walks one in order finds each input."""

import ctypes
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .contract import Batch

HUGE_PAGE = 2**21
MADV_HUGEPAGE = 14  # part of Linux's ABI; some builds of Python leave it out of `mmap`


class Strided(NamedTuple):
    """Element i lies at (i % inner)·step + (i // inner % middle)·middle_step + (i // inner // middle)·outer_step."""

    data: Any
    inner: int
    step: int
    middle: int
    middle_step: int
    outer_step: int


def walk(batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None) -> tuple[Any, ...]:
    """The batch's five tensors and the scale in the outputs' memory order: each flat, `Strided` or absent."""
    logits, target, weight, pos_weight, mask, _ = batch
    operands = logits, target, weight, pos_weight, mask, scale
    if (
        weight is pos_weight is mask is None
        and type(scale) is float
        and logits.is_contiguous()
        and target.is_contiguous()
    ):
        return operands
    output = slopes if slopes is not None else losses if losses is not None else logits
    if output is logits and not logits.is_contiguous():
        output = torch.empty_like(logits, device="meta")
    return tuple([each if each is None or type(each) is float else _follow(each, output) for each in operands])


def _follow(operand: Any, output: Tensor) -> Any:
    if operand.stride() == output.stride() and operand.shape == output.shape:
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


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to back a large new tensor with huge pages: faults on small ones cost more than the kernel."""
    if fresh.nbytes >= 2 * HUGE_PAGE and fresh.is_cpu and (advise := _madvise()):
        start = -(-fresh.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        advise(ctypes.c_void_p(start), ctypes.c_size_t(size), MADV_HUGEPAGE)
    return fresh


@functools.cache
def _madvise() -> Any:
    return getattr(ctypes.CDLL(None), "madvise", None) if sys.platform == "linux" else None

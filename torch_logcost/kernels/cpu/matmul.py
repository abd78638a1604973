"""Matrix products in register tiles (Goto and van de Geijn, 2008), for the shapes on which torch's library is slow."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_ops
from .jit.inlining import inline
from .jit.launch import Kernel, add_tasks
from .jit.memory import REGISTER_BYTES, WHOLE, advance, load, load_column, prefetch, register, scratch, store, store_sum
from .jit.simd import length, repeat

HEIGHT = REGISTER_BYTES // 8  # a tile of sums, two registers wide, takes half of the registers
DEPTH = 128  # rows of the right factor at a time, so that a strip of them stays in the nearest cache
STRIP_ITEMS = DEPTH * 32
TASK_ROWS, TASK_COLUMNS = 128, 512  # a task's output fits L2, and its rows repay copying each strip
# With AVX-512 this ran at 420 to 470 GFLOPS on two Zen 5 cores, as oneDNN does, and torch's MKL at 160 to 220.
# Elsewhere it serves only products with a side this short, where MKL took two to four times as long.
THIN = 32
WORTH_A_LAUNCH = 2**20  # multiplications; at 256 × 128 × 10, a third of it, torch's call was the quicker


class Matrix(NamedTuple):
    data: Any
    row_step: int
    step: int


@inline
def corner(matrix: Any, row: int, column: int) -> Any:
    return Matrix(advance(matrix.data, row * matrix.row_step + column * matrix.step), matrix.row_step, matrix.step)


@inline
def add_strip(A: Any, B: Any, start: Any, out: Any, rows: int, depth: int, columns: int, like: Any) -> None:
    """out = start + A·B, for at most DEPTH rows of B and one vector of its columns. Only A may have gaps in a row."""
    strip, tile = scratch(like, STRIP_ITEMS), scratch(like, 256)
    for k in range(depth):
        prefetch(advance(B.data, k * B.row_step + length(like)), length(register(strip)), 2, 3)
        store(strip, k * length(like), WHOLE, load(B.data, k * B.row_step, columns, like))
    for top in range(0, rows, HEIGHT):
        sums = repeat(like, HEIGHT)
        for k in range(depth):
            column = corner(A, top, k).data
            if A.row_step > 1:  # else the next rows share these lines, and asking cost a Gram matrix a tenth
                prefetch(advance(column, (HEIGHT + k % HEIGHT) * A.row_step), 0, 1, 3)
            across = repeat(load(strip, k * length(like), WHOLE, like), HEIGHT)
            sums += load_column(column, A.row_step, rows - top, like, HEIGHT) * across
        store(tile, 0, WHOLE, sums)
        for r in range(min(HEIGHT, rows - top)):
            values = load(tile, r * length(like), WHOLE, like)
            store_sum(corner(out, top + r, 0).data, corner(start, top + r, 0).data, columns, values)


class _Plan(NamedTuple):
    rows: int
    depth: int
    columns: int
    part_depth: int
    width: int  # of a task's columns
    down: int  # tasks
    across: int


@Kernel
def _matmul(task: int, plan: Any, A: Any, B: Any, start: Any, out: Any) -> float:
    """Each part of the depth has an output of its own, under the one before."""
    part, place = divmod(task, plan.down * plan.across)
    top, first = place // plan.across * TASK_ROWS, place % plan.across * plan.width
    narrow = register(out.data)
    like = repeat(narrow, 2)
    rows, begin = min(TASK_ROWS, plan.rows - top), part * plan.part_depth
    for k in range(begin, min(begin + plan.part_depth, plan.depth), DEPTH):
        for left in range(first, min(first + plan.width, plan.columns), length(like)):
            sums = corner(out, part * plan.rows + top, left)
            before = corner(start, top, left) if k == begin else sums
            depth, columns = min(DEPTH, plan.depth - k), plan.columns - left
            if columns > length(narrow):
                add_strip(corner(A, top, k), corner(B, k, left), before, sums, rows, depth, columns, like)
            else:
                add_strip(corner(A, top, k), corner(B, k, left), before, sums, rows, depth, columns, narrow)
    return 0.0


def matmul(left: Tensor, right: Tensor, out: Tensor, start: Tensor | None) -> None:
    (rows, depth), columns = left.shape, right.shape[1]
    is_ours = left.layout is right.layout is torch.strided and left.dtype is out.dtype and left.itemsize >= 4
    gains = rows * depth * columns >= WORTH_A_LAUNCH and (REGISTER_BYTES == 64 or min(rows, depth, columns) <= THIN)
    if not (is_ours and gains):
        return torch_ops.matmul(left, right, out, start)
    # Where the output is small, threads share the depth, as long as their outputs stay far smaller than the factors.
    parts = max(1, min(16, depth // 256, (rows + columns) * depth // (16 * rows * columns)))
    part_depth = -(-depth // (DEPTH << parts.bit_length() - 1)) * DEPTH
    parts = -(-depth // part_depth)
    down, width = -(-rows // TASK_ROWS), TASK_COLUMNS
    while width > 32 and parts * down * -(-columns // width) < 4 * torch.get_num_threads():  # it changes no sum
        width //= 2
    plan = _Plan(rows, depth, columns, part_depth, width, down, -(-columns // width))
    sums = out if parts == 1 else out.new_empty(parts * rows * columns)
    addend = start.contiguous() if start is not None and parts == 1 else out.new_zeros(columns)
    right = right if right.stride(1) == 1 else right.contiguous()
    _matmul(
        parts * plan.down * plan.across,
        plan,
        Matrix(left, *left.stride()),
        Matrix(right, right.stride(0), 1),
        Matrix(addend, columns if addend.dim() == 2 else 0, 1),
        Matrix(sums, columns, 1),
    )
    if parts > 1:
        total = add_tasks(sums, parts).view(rows, columns)
        out.copy_(total) if start is None else torch.add(start, total, out=out)
    return None

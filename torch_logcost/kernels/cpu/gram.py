"""The upper triangle of AᵀA. torch has no such product, and its general one takes two to four times as long."""

from typing import Any

import torch
from torch import Tensor

from .jit.launch import Kernel
from .jit.memory import REGISTER_BYTES, accumulate, advance, load, load_spread, register, scratch, store
from .jit.simd import inline, length, repeat
from .matrices import describe, stored

LONG_ROW = 16  # entries; with fewer, threads spend their time on each other's rows
HEIGHT = REGISTER_BYTES // 8  # a tile of sums, two registers wide, takes half of the registers
TILE_ITEMS = 256
DEPTH = 128  # rows of A at a time, so that a strip of them stays in the nearest cache
STRIP_ITEMS = DEPTH * 32


@inline
def _add_strip(A: Any, rows: int, n: int, left: int, out: Any) -> None:
    like = repeat(register(A), 2)
    tile, strip = scratch(A, TILE_ITEMS), scratch(A, STRIP_ITEMS)
    for k in range(rows):
        store(strip, k * length(like), TILE_ITEMS, load(A, k * n + left, n - left, like))
    for top in range(0, min(left + length(like), n), HEIGHT):
        sums = repeat(like, HEIGHT)
        for k in range(rows):
            across = repeat(load(strip, k * length(like), TILE_ITEMS, like), HEIGHT)
            sums += load_spread(advance(A, k * n + top), n - top, like, HEIGHT) * across
        store(tile, 0, TILE_ITEMS, sums)
        for r in range(min(HEIGHT, n - top)):
            accumulate(out, (top + r) * n + left, n - left, load(tile, r * length(like), TILE_ITEMS, like))


@Kernel
def _gram(task: int, tasks: int, A: Any, m: int, n: int, out: Any) -> float:
    """Strips of columns grow longer to the right, so they are dealt out to the tasks back and forth."""
    width = 2 * length(register(A))
    for start in range(0, m, DEPTH):
        for strip in range(-(-n // width)):
            turn = strip % (2 * tasks)
            if min(turn, 2 * tasks - 1 - turn) == task:
                _add_strip(advance(A, start * n), min(DEPTH, m - start), n, strip * width, out)
    return 0.0


def add_gram(A: Tensor, out: Tensor) -> None:
    # Each entry is one task's sum, in row order, so the count of tasks does not change it.
    tasks = min(torch.get_num_threads(), -(-A.shape[1] * A.itemsize // (2 * REGISTER_BYTES)))
    _gram(tasks, tasks, A.contiguous(), *A.shape, out)


@Kernel
def _sparse_gram(
    task: int, tasks: int, X: Any, m: int, shift: Any, weight: Any, scale: Any, places: Any, n: int, out: Any
) -> float:
    """Each task owns some rows of `out`. The ones are one more entry, after each row's stored ones."""
    for row in range(m):
        start, stop = X.starts[row], X.starts[row + 1]
        for k in range(start, stop + 1):
            column = X.indices[k] if k < stop else X.columns
            if places[column] >= 0 and places[column] % tasks == task:
                factor = (stored(X, k, shift, False) if k < stop else 1.0) * scale[column] * weight[row]
                sums = advance(out, places[column] * n)
                for other in range(start, stop):
                    if places[X.indices[other]] >= 0:
                        sums[places[X.indices[other]]] += factor * (
                            stored(X, other, shift, False) * scale[X.indices[other]]
                        )
                if places[X.columns] >= 0:
                    sums[places[X.columns]] += factor * scale[X.columns]
    return 0.0


def add_sparse_gram(
    X: Tensor, shift: Tensor | None, weight: Tensor, scale: Tensor, places: Tensor, out: Tensor
) -> None:
    described, m = describe(X), X.shape[0]
    assert described is not None
    tasks = torch.get_num_threads() if described[1] > LONG_ROW * m else 1
    _sparse_gram(tasks, tasks, described[0], m, shift, weight.contiguous(), scale, places, len(out), out)

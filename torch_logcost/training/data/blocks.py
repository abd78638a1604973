"""One process's rows of X, served in blocks on the device that computes, and never copied whole on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays import Matrix, as_array, as_tensor, is_shareable, readable, without_repeats
from ..._checks import check_tensor
from ..._sparse import as_csr, row_range, take_rows, to_scipy
from ..._transfers import to_device
from ...kernels import backend_for
from .streaming import streamed

VIEW_ROWS = 2**22
SCRATCH_ROWS = 2**17  # in a block for which a few numbers a row are kept
CARD_SCALE = 32  # a card needs that many times the work that fits a CPU's cache, to outweigh a launch
COPY_BYTES = {"cpu": 2**22, "cuda": 2**28}  # in a block that has to be copied to be read
CARD_SHARE = 0.7  # of a card's free memory; larger data is streamed through it
# What a card needs beside X: for each row; and for each entry of one sparse block, of which torch makes copies.
ROW_BYTES, SPARSE_WORK_BYTES = 48, 100
SPARSE_WORK_SHARE = 0.2  # of its free memory


class RowBlocks:
    def __init__(self, X: Matrix, device: torch.device) -> None:
        self.device, self._scale = device, 1 if device.type == "cpu" else CARD_SCALE
        self._X = self._given = _matrix(X, device)
        self.rows, self.columns = int(self._X.shape[0]), int(self._X.shape[1])
        corner = self._X if isinstance(self._X, Tensor) else as_tensor("X", self._X[:1])
        self.dtype, self.home, self.is_sparse = corner.dtype, corner.device, corner.layout != torch.strided
        self.entries = corner.values().numel() if self.is_sparse else self.rows * self.columns
        self.scratch_rows = SCRATCH_ROWS * self._scale
        self._size = self.entries * (corner.element_size() + 8 * self.is_sparse) + ROW_BYTES * self.rows
        self._block_rows = VIEW_ROWS
        self._views: dict[int, list[tuple[slice, Tensor]]] = {}
        if device.type == "cuda":
            self._move_if_it_fits(self._size)
        self._settle()

    def leave_card(self) -> None:
        """Frees a copy that was made there. Any later read is streamed."""
        if self._X is not self._given:
            self._X, self._views = self._given, {}
            self._settle()

    def _settle(self) -> None:
        device, size = self.device, self._size
        self.is_resident = isinstance(self._X, Tensor) and self._X.device == device
        if not self.is_resident:
            self._block_rows = min(self._block_rows, COPY_BYTES[device.type] * self.rows // max(size, 1) + 1)
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" and not self.is_resident else None

    def _move_if_it_fits(self, size: int) -> None:
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + spare
        if self.is_sparse:
            entries = int(SPARSE_WORK_SHARE * free) // SPARSE_WORK_BYTES
            self._block_rows = min(VIEW_ROWS, entries * self.rows // (self.entries + 1) + 1)
            size += SPARSE_WORK_BYTES * min(entries, self.entries)
        if isinstance(self._X, Tensor) and size < CARD_SHARE * free:
            self._X = to_device(self._X, self.device)

    @property
    def is_rounded(self) -> bool:
        """Whether the values were rounded to float32 or less. Integers are exact."""
        return self.dtype.is_floating_point and self.dtype != torch.float64

    def rows_holding(self, entries: int) -> int:
        """About how many rows hold that many entries."""
        return min(self.scratch_rows, entries * self.rows // (self.entries + 1) + 1)

    def chunk_rows(self, entries: int) -> int:
        """The rows of a chunk that would have that many entries on a CPU."""
        return self.rows_holding(entries * self._scale)

    def blocks(self, max_rows: int = VIEW_ROWS) -> Iterator[tuple[slice, Tensor]]:
        step = min(max_rows, self._block_rows)
        if self.is_sparse and self._X.is_cuda:  # type: ignore[union-attr]
            # Finding where a sparse block starts waits for the card, so it is done once.
            self._views[step] = self._views.get(step) or list(self._cut(step))
        blocks = iter(self._views[step]) if step in self._views else self._cut(step)
        if self._copies is not None and self.home.type == "cpu":
            return streamed(blocks, self._copies)
        return blocks if self.is_resident else ((rows, to_device(X, self.device)) for rows, X in blocks)

    def _cut(self, step: int) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, self.rows, step):
            rows = slice(start, min(start + step, self.rows))
            yield (
                rows,
                row_range(self._X, start, rows.stop) if isinstance(self._X, Tensor) else as_tensor("X", self._X[rows]),
            )

    def of_columns(self, columns: np.ndarray) -> "RowBlocks":
        """A copy of these columns."""
        if self.is_sparse:
            part: Any = to_scipy(self._X)[:, columns]  # type: ignore[arg-type]
        elif isinstance(self._X, Tensor):
            part = self._X.gather(1, to_device(columns, self._X.device).expand(self.rows, -1))
        else:
            part = self._X[:, columns]
        return RowBlocks(part, self.device)

    def take(self, rows: Tensor) -> Tensor:
        if isinstance(self._X, Tensor):
            return to_device(take_rows(self._X, to_device(rows, self._X.device)), self.device)
        return to_device(as_tensor("X", self._X[rows.cpu().numpy()]), self.device)


def _matrix(X: Matrix, device: torch.device) -> Tensor | np.ndarray:
    """A tensor, or else an array that torch cannot view, to be converted a block at a time."""
    given: Any = X if isinstance(X, Tensor) or hasattr(X, "tocsr") else as_array("X", X)
    if len(shape := given.shape) != 2:
        raise ValueError(f"X must have shape (rows, columns), but has {tuple(shape)}; for one feature, pass X[:, None]")
    if isinstance(given, np.ndarray) and not is_shareable(given):
        return given
    matrix = as_tensor("X", given, canonical=False).detach()
    check_tensor("X", matrix)
    matrix = as_csr(readable(matrix))
    if matrix.layout == torch.strided or (
        matrix.device.type == device.type and backend_for(matrix).reads_as_is(matrix)
    ):
        return matrix
    return without_repeats(matrix)

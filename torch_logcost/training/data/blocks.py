"""One process's rows of X, served in blocks on the device that computes, and never copied whole on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays import Matrix, as_array, as_tensor, is_shareable, readable, without_repeats
from ..._checks import check_tensor
from ..._sparse import as_csr, row_range, take_rows, to_scipy
from ...kernels import backend_for

VIEW_ROWS = 2**22
SCRATCH_ROWS = 2**17  # in a block for which a few numbers a row are kept
COPY_BYTES = {"cpu": 2**22, "cuda": 2**28}  # in a block that has to be copied to be read
CARD_SHARE = 0.7  # of a card's free memory; larger data is streamed through it


def resolve_device(device: torch.device | str | None, X: Matrix) -> torch.device:
    """Where to compute. The solver needs float64, so data on a device without it is read by the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device(device if device is not None else X.device if isinstance(X, Tensor) else "cpu")
    return chosen if chosen.type == "cuda" else torch.device("cpu")


class RowBlocks:
    def __init__(self, X: Matrix, device: torch.device) -> None:
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device {device} was asked for, but torch sees no such GPU; use cpu or auto")
        self.device = device
        self._X = _matrix(X, device)
        self.rows, self.columns = int(self._X.shape[0]), int(self._X.shape[1])
        corner = self._X if isinstance(self._X, Tensor) else as_tensor("X", self._X[:1])
        self.dtype, self.home, self.is_sparse = corner.dtype, corner.device, corner.layout != torch.strided
        self.entries = corner.values().numel() if self.is_sparse else self.rows * self.columns
        size = self.entries * (corner.element_size() + 8 * self.is_sparse) + 16 * self.rows
        if (
            device.type == "cuda"
            and isinstance(self._X, Tensor)
            and size < CARD_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self._X = self._X.to(device)
        self.is_resident = isinstance(self._X, Tensor) and self._X.device.type == device.type
        self._block_rows = VIEW_ROWS if self.is_resident else COPY_BYTES[device.type] * self.rows // max(size, 1) + 1

    @property
    def is_rounded(self) -> bool:
        """Whether the values were rounded to float32 or less. Integers are exact."""
        return self.dtype.is_floating_point and self.dtype != torch.float64

    def rows_holding(self, entries: int) -> int:
        """About how many rows hold that many entries."""
        return min(SCRATCH_ROWS, entries * self.rows // (self.entries + 1) + 1)

    def blocks(self, max_rows: int = VIEW_ROWS) -> Iterator[tuple[slice, Tensor]]:
        step = min(max_rows, self._block_rows)
        for start in range(0, self.rows, step):
            rows = slice(start, min(start + step, self.rows))
            X = row_range(self._X, start, rows.stop) if isinstance(self._X, Tensor) else as_tensor("X", self._X[rows])
            yield rows, X.to(self.device)

    def of_columns(self, columns: np.ndarray) -> "RowBlocks":
        """A copy of these columns."""
        if self.is_sparse:
            part: Any = to_scipy(self._X)[:, columns]  # type: ignore[arg-type]
        elif isinstance(self._X, Tensor):
            part = self._X.index_select(1, torch.from_numpy(columns).to(self._X.device))
        else:
            part = self._X[:, columns]
        return RowBlocks(part, self.device)

    def take(self, rows: Tensor) -> Tensor:
        if isinstance(self._X, Tensor):
            return take_rows(self._X, rows.to(self._X.device)).to(self.device)
        return as_tensor("X", self._X[rows.cpu().numpy()]).to(self.device)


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

"""One process's rows, served in blocks on the device that computes, and never copied whole on the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import as_array, as_csr, as_tensor, is_shareable, row_range, take_rows
from .._checks import check_tensor

VIEW_ROWS = 2**22
COPY_BYTES = {"cpu": 2**22, "cuda": 2**28}  # in a block that has to be copied to be read
CARD_SHARE = 0.7  # of a card's free memory; larger data is streamed through it


class Block(NamedTuple):
    start: int
    X: Tensor
    y: Tensor
    weight: Tensor | None


def resolve_device(device: torch.device | str | None, X: Any) -> torch.device:
    """Where to compute. The solver needs float64, so data on a device without it is read by the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device(device if device is not None else X.device if isinstance(X, Tensor) else "cpu")
    return chosen if chosen.type == "cuda" else torch.device("cpu")


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether values were rounded to float32 or less. Integers are exact."""
    return dtype.is_floating_point and dtype != torch.float64


def require_device(device: torch.device) -> None:
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} was asked for, but torch sees no such GPU; use cpu or auto")


class Examples:
    def __init__(self, X: Any, y: Any, sample_weight: Any, device: torch.device) -> None:
        require_device(device)
        self.device = device
        self._X = _matrix(X)
        self.rows, self.columns = int(self._X.shape[0]), int(self._X.shape[1])
        self._y = _vector("y", y, self.rows)
        self._weight = None if sample_weight is None else _vector("sample_weight", sample_weight, self.rows)
        self.signed_labels = False

        corner = self._X if isinstance(self._X, Tensor) else as_tensor("X", self._X[:1])
        self.dtype, self.home, self.is_sparse = corner.dtype, corner.device, corner.layout != torch.strided
        self.entries = corner.values().numel() if self.is_sparse else self.rows * self.columns
        size = self.entries * (corner.element_size() + 8 * self.is_sparse) + 16 * self.rows
        if (
            device.type == "cuda"
            and isinstance(self._X, Tensor)
            and size < CARD_SHARE * torch.cuda.mem_get_info(device)[0]
        ):
            self._X, self._y = self._X.to(device), self._y.to(device)
            self._weight = None if self._weight is None else self._weight.to(device)
        in_place = isinstance(self._X, Tensor) and self._X.device.type == device.type
        self._block_rows = VIEW_ROWS if in_place else max(1, COPY_BYTES[device.type] * self.rows // max(size, 1))

    def blocks(self, max_rows: int = VIEW_ROWS) -> Iterator[Block]:
        step = min(max_rows, self._block_rows)
        for start in range(0, self.rows, step):
            stop = start + step
            X = row_range(self._X, start, stop) if isinstance(self._X, Tensor) else as_tensor("X", self._X[start:stop])
            yield Block(start, X.to(self.device), *self.labels(start, stop))

    def labels(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """These rows' targets and weights."""
        y = self._y[start:stop].to(self.device)
        weight = None if self._weight is None else self._weight[start:stop].to(self.device)
        return y > 0 if self.signed_labels else y, weight

    def take(self, rows: Tensor) -> Tensor:
        """The chosen rows of X."""
        if isinstance(self._X, Tensor):
            return take_rows(self._X, rows.to(self._X.device)).to(self.device)
        return as_tensor("X", self._X[rows.numpy()]).to(self.device)


def _matrix(X: Any) -> Tensor | np.ndarray:
    """A tensor, or else an array that torch cannot view, to be converted a block at a time."""
    if not isinstance(X, Tensor) and not hasattr(X, "tocsr"):
        X = as_array("X", X)
    if len(X.shape) != 2:
        raise ValueError(
            f"X must have shape (rows, columns), but has {tuple(X.shape)}; for one feature, pass X[:, None]"
        )
    if isinstance(X, np.ndarray) and not is_shareable(X):
        return X
    X = as_tensor("X", X).detach()
    check_tensor("X", X)
    return as_csr(X)


def _vector(name: str, values: Any, rows: int) -> Tensor:
    values = as_tensor(name, values).detach()
    check_tensor(name, values)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but X has {rows} rows")
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has few operations for these
        values = values.double()
    return values.reshape(rows)

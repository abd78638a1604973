"""Takes NumPy arrays and sparse matrices as tensors, sharing their memory where torch can."""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Frame(Protocol):
    """A pandas, polars or Arrow table."""

    @property
    def columns(self) -> Any: ...


class SciPySparse(Protocol):
    """Any of SciPy's sparse arrays and matrices, which this module does not import."""

    def tocsr(self) -> Any: ...


Vector: TypeAlias = Tensor | ArrayLike
Matrix: TypeAlias = Tensor | ArrayLike | SciPySparse | Frame


def as_tensor(name: str, value: Any, canonical: bool = True) -> Tensor:
    """A tensor as it is; a SciPy sparse matrix as a CSR tensor; anything else through NumPy.

    A `canonical` CSR tensor has each row's columns in order and none twice, as torch's own operations expect.
    """
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "tocsr"):
        matrix = value.tocsr()
        if canonical and not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        starts, columns, values = (as_tensor(name, part) for part in (matrix.indptr, matrix.indices, matrix.data))
        return csr(starts, columns.to(starts.dtype), values, matrix.shape)
    array = as_array(name, value)
    if not is_shareable(array):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        array = np.asarray(_WritableView(array))
    return torch.from_numpy(array)


def is_frame(value: Any) -> bool:
    """Whether it is a pandas, polars or Arrow table, with none of them imported."""
    return hasattr(type(value), "columns")


def refuse_other_indexes(**given: Any) -> None:
    """Rows are paired by position, which is not what a pandas user means if the indexes differ."""
    indexes = {name: value.index for name, value in given.items() if hasattr(getattr(value, "index", None), "equals")}
    for (first, index), (second, other) in itertools.pairwise(indexes.items()):
        if len(index) == len(other) and not index.equals(other):
            raise ValueError(
                f"the indexes of {first} and {second} differ, so their rows may not belong together; align them with "
                f"{second}.loc[{first}.index], or pair them by position with {second}.to_numpy()"
            )


class _WritableView:
    """torch warns that it cannot protect read-only memory. We only read it, so the warning is noise."""

    def __init__(self, array: np.ndarray) -> None:
        self.base = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def as_array(name: str, value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them or drop their rows")
    array = np.asarray(value)
    if array.dtype.kind == "O":  # a data frame whose columns differ in type
        with contextlib.suppress(TypeError, ValueError):
            array = array.astype(np.float64)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    return array


def is_shareable(array: np.ndarray) -> bool:
    return array.dtype.isnative and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: Any) -> Tensor:
    with _without_beta_warning():
        return torch.sparse_csr_tensor(starts, columns, values, shape, device=values.device, check_invariants=False)


def as_csr(matrix: Tensor) -> Tensor:
    """A sparse matrix in CSR form; a dense one as it is."""
    if matrix.layout in (torch.strided, torch.sparse_csr):
        return matrix
    with _without_beta_warning():
        return matrix.to_sparse_csr()


def to_scipy(matrix: Tensor) -> Any:
    from scipy import sparse

    values = matrix.values().float() if matrix.dtype in (torch.float16, torch.bfloat16) else matrix.values()
    parts = (part.cpu().numpy() for part in (values, matrix.col_indices(), matrix.crow_indices()))
    return sparse.csr_array(tuple(parts), matrix.shape)


def without_repeats(matrix: Tensor) -> Tensor:
    """A CSR tensor in canonical form."""
    host = to_scipy(matrix)
    return matrix if host.has_canonical_format else as_tensor("X", host).to(matrix.device)


def map_entries(matrix: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A dense or CSR matrix with a change to each stored entry."""
    if matrix.layout == torch.strided:
        return change(matrix)
    return csr(matrix.crow_indices(), matrix.col_indices(), change(matrix.values()), matrix.shape)


def _without_beta_warning() -> Any:
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def row_range(matrix: Tensor, start: int, stop: int) -> Tensor:
    """matrix[start:stop] as a view, which torch does not offer for CSR."""
    if matrix.layout == torch.strided:
        return matrix[start:stop]
    if start == 0 and stop >= matrix.shape[0]:
        return matrix
    starts = matrix.crow_indices()[start : stop + 1]
    entries = slice(int(starts[0]), int(starts[-1]))
    shape = (len(starts) - 1, matrix.shape[1])
    return csr(starts - starts[0], matrix.col_indices()[entries], matrix.values()[entries], shape)


def take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """matrix[rows], which torch does not offer for CSR."""
    if matrix.layout == torch.strided:
        return matrix.index_select(0, rows) if matrix.stride(1) == 1 else matrix[rows]
    starts, stops = (matrix.crow_indices().index_select(0, each).long() for each in (rows, rows + 1))
    new_starts = torch.nn.functional.pad((stops - starts).cumsum(0), (1, 0))
    jumps, counts = starts - new_starts[:-1], stops - starts
    if rows.is_cpu:  # NumPy is several times as fast
        entries = torch.from_numpy(np.repeat(jumps.numpy(), counts.numpy()) + np.arange(int(new_starts[-1])))
    else:
        entries = torch.repeat_interleave(jumps, counts)
        entries += torch.arange(len(entries), device=rows.device)
    columns, values = (part.index_select(0, entries) for part in (matrix.col_indices(), matrix.values()))
    return csr(new_starts.to(columns.dtype), columns, values, (len(rows), matrix.shape[1]))

"""CSR tensors: making and checking them, and the operations on rows that torch offers for dense ones alone."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._torch_internals import stored_indices, version
from ._transfers import to_host

SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_checked = WeakIdKeyDictionary()  # each tensor's version when its indices were last found sound


def check_indices(name: str, matrix: Tensor) -> None:
    """torch does not, by default, and its own kernels and ours would read or write out of bounds."""
    if matrix.layout not in SPARSE:
        raise TypeError(f"{name} must be dense or sparse, but its layout is {matrix.layout}")
    if matrix.is_meta or _checked.get(matrix, -1) == (now := version(matrix)):
        return
    if matrix.layout == torch.sparse_coo:
        for indices, size in zip(stored_indices(matrix), matrix.shape, strict=False):
            _check_range(name, _ends(indices), size)
    elif matrix.dim() != 2:
        raise ValueError(f"a compressed sparse {name} must be a matrix, but has shape {tuple(matrix.shape)}")
    else:
        block = matrix.values().shape[1:] or (1, 1)
        rows, columns = (size // step for size, step in zip(matrix.shape, block, strict=True))
        if matrix.layout in (torch.sparse_csr, torch.sparse_bsr):
            _check_compressed(name, matrix.crow_indices(), matrix.col_indices(), len(matrix.values()), rows, columns)
        else:
            _check_compressed(name, matrix.ccol_indices(), matrix.row_indices(), len(matrix.values()), columns, rows)
    if now is not None:
        _checked[matrix] = now


def check_scipy_indices(name: str, matrix: Any) -> None:
    """At every call, since nothing tells whether a SciPy matrix has been written to."""

    def view(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(indices, requirements=("C", "W")))

    if matrix.ndim == 2 and matrix.format in ("csr", "csc"):
        lines, width = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
        used = slice(matrix.indptr[-1] if len(matrix.indptr) else 0)  # SciPy may keep spare room
        _check_compressed(name, view(matrix.indptr), view(matrix.indices[used]), len(matrix.data[used]), lines, width)
    elif matrix.format == "coo":
        for indices, size in zip(matrix.coords, matrix.shape, strict=True):
            _check_range(name, _ends(view(indices)), size)


def _check_compressed(name: str, starts: Tensor, indices: Tensor, entries: int, lines: int, width: int) -> None:
    if len(starts) == lines + 1 and len(indices) == entries:
        falls = (starts[1:] < starts[:-1]).any().to(starts.dtype)
        first, last, falls, *ends = torch.stack([starts[0], starts[-1], falls, *_ends(indices)]).tolist()
        if first == 0 and last == entries and not falls:
            return _check_range(name, ends, width)
    raise ValueError(
        f"{name} is a damaged sparse matrix: its index pointers do not rise from 0 to its {entries} entries"
    )


def _ends(indices: Tensor) -> Any:
    return indices.aminmax() if len(indices) else ()


def _check_range(name: str, ends: Any, size: int) -> None:
    for index in map(int, ends):
        if not 0 <= index < size:
            raise ValueError(
                f"{name} is a damaged sparse matrix: it has the index {index} along an axis of size {size}"
            )


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: Any) -> Tensor:
    with _without_sparse_notices():
        return torch.sparse_csr_tensor(starts, columns, values, shape, device=values.device, check_invariants=False)


def as_csr(matrix: Tensor) -> Tensor:
    """A sparse matrix in CSR form; a dense one as it is."""
    if matrix.layout in (torch.strided, torch.sparse_csr):
        return matrix
    with _without_sparse_notices():
        return matrix.to_sparse_csr()


def to_scipy(matrix: Tensor) -> Any:
    from scipy import sparse

    values = matrix.values().float() if matrix.dtype in (torch.float16, torch.bfloat16) else matrix.values()
    return sparse.csr_array(tuple(to_host(values, matrix.col_indices(), matrix.crow_indices())), matrix.shape)


def map_entries(matrix: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A dense or CSR matrix with a change to each stored entry."""
    if matrix.layout == torch.strided:
        return change(matrix)
    return csr(matrix.crow_indices(), matrix.col_indices(), change(matrix.values()), matrix.shape)


def for_each_entry(matrix: Tensor, row_values: Tensor) -> Tensor:
    """The value of each stored entry's row."""
    return row_values.repeat_interleave(matrix.crow_indices().diff(), output_size=len(matrix.values()))


def without_junk(matrix: Tensor, ignored: Tensor, keeps_finite: bool = False) -> Tensor:
    """With 0 in the rows that `ignored` marks: a weight of 0 would not remove their NaN, or their overflow."""
    is_dense = matrix.layout == torch.strided
    marks = ignored[:, None] if is_dense else for_each_entry(matrix, ignored)

    def cleared(values: Tensor) -> Tensor:
        values = values.long() if is_wide_unsigned(values) else values
        return values.masked_fill(marks & ~values.isfinite() if keeps_finite else marks, 0)

    return map_entries(matrix, cleared)


def is_wide_unsigned(values: Tensor) -> bool:
    """torch has few operations for these."""
    return values.dtype in (torch.uint16, torch.uint32, torch.uint64)


def sparse_times(matrix: Tensor, dense: Tensor) -> Tensor:
    """In their own dtype: torch has few sparse products in autocast's."""
    with torch.autocast(matrix.device.type, enabled=False):
        return torch.sparse.mm(matrix, dense)


@contextlib.contextmanager
def _without_sparse_notices() -> Iterator[None]:
    """Adds one filter and takes it out. `catch_warnings` would restore a list that other threads have changed."""
    filters: Any = warnings.filters
    # torch 2.11 gives the second even to a call that opts out.
    notices = re.compile(r"Sparse (\w+ tensor support is in beta|invariant checks are implicitly disabled)")
    entry = ("ignore", notices, UserWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # someone has reset the filters
            filters.remove(entry)


def row_range(matrix: Tensor, start: int, stop: int) -> Tensor:
    """matrix[start:stop] as a view, which torch does not offer for CSR."""
    if matrix.layout == torch.strided:
        return matrix[start:stop]
    if start == 0 and stop >= matrix.shape[0]:
        return matrix
    starts = matrix.crow_indices()[start : stop + 1]
    entries = slice(*starts[:: max(len(starts) - 1, 1)].expand(2).tolist())
    shape = (len(starts) - 1, matrix.shape[1])
    return csr(starts - starts[0], matrix.col_indices()[entries], matrix.values()[entries], shape)


def _rows_of(values: Tensor, rows: Tensor) -> Tensor:
    return values[rows] if is_wide_unsigned(values) else values.index_select(0, rows)


def take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """matrix[rows], which torch does not offer for CSR."""
    if matrix.layout == torch.strided:
        return _rows_of(matrix, rows) if matrix.stride(1) == 1 else matrix[rows]
    starts, stops = (matrix.crow_indices().index_select(0, each).long() for each in (rows, rows + 1))
    new_starts = torch.nn.functional.pad((stops - starts).cumsum(0), (1, 0))
    jumps, counts = starts - new_starts[:-1], stops - starts
    if rows.is_cpu:  # NumPy is several times as fast
        entries = torch.from_numpy(np.repeat(jumps.numpy(), counts.numpy()) + np.arange(int(new_starts[-1])))
    else:
        entries = torch.repeat_interleave(jumps, counts)
        entries += torch.arange(len(entries), device=rows.device)
    columns, values = (_rows_of(part, entries) for part in (matrix.col_indices(), matrix.values()))
    return csr(new_starts.to(columns.dtype), columns, values, (len(rows), matrix.shape[1]))

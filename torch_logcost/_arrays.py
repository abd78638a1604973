"""Takes NumPy arrays and sparse matrices as tensors, sharing their memory where torch can."""

import contextlib
import itertools
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ._sparse import SPARSE, check_indices, check_scipy_indices, csr, to_scipy
from ._torch_internals import has_storage, is_zero_tensor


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
        if value.layout is not torch.strided:
            check_indices(name, value)
        return value
    if hasattr(value, "tocsr"):
        check_scipy_indices(name, value)
        matrix = value.tocsr()
        if canonical and not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        parts = matrix.indptr, matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz]
        starts, columns, values = (as_tensor(name, part) for part in parts)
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


def without_repeats(matrix: Tensor) -> Tensor:
    """A CSR tensor in canonical form."""
    host = to_scipy(matrix)
    return matrix if host.has_canonical_format else as_tensor("X", host).to(matrix.device)


def has_own_memory(tensor: Tensor) -> bool:
    """Whether a kernel may read it. Raises if its storage was freed or shrunk, where torch itself would crash."""
    if not has_storage(tensor):
        return tensor.layout in SPARSE
    size = tensor.untyped_storage().nbytes()
    if tensor.is_contiguous():
        if size >= tensor.nbytes and not tensor.storage_offset() and tensor.data_ptr():
            return True  # the usual case, in half the time
        span = tensor.numel()
    else:
        span = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    if span and size < (tensor.storage_offset() + span) * tensor.itemsize:
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed or shrunk")
    return not (tensor.is_meta or is_zero_tensor(tensor))


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel may read it as it is, and else a copy."""
    return tensor.resolve_neg() if has_own_memory(tensor) else tensor.clone()


def require_memory(*tensors: Tensor | None) -> None:
    if not all(tensor is None or has_own_memory(tensor) for tensor in tensors):
        raise RuntimeError("a tensor has no memory of its own; pass its clone()")

"""Holds each kind of call to torch ops' answer on a small input, before the user's data may depend on it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract import Batch, KernelError, working_dtype

SHAPE = (131, 67)  # several blocks, two programs, and a ragged end
LEAST_ROWS, ENTRIES, MOST_COLUMNS = 37, 2**14, 2**13
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the largest
_passed: set[Any] = set()


class _StandIn(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    size: float = 1.0  # of its entries
    is_by_columns: bool = False


def checked(reference: Callable[..., Any], describe: Callable[..., Any]) -> Callable[..., Any]:
    """`describe` turns the arguments into a small call of the same kind, and gives the dtype of the work.

    Sparse and empty inputs are left to the reference.
    """
    return functools.partial(_checked, reference, describe)


def _checked(reference: Callable[..., Any], describe: Callable[..., Any], operation: Callable[..., Any]) -> Any:
    @functools.wraps(operation)
    def run(*arguments: Any) -> Any:
        first = arguments[0].logits if isinstance(arguments[0], Batch) else arguments[0]
        if first.layout != torch.strided or not first.numel():
            return reference(*arguments)
        small, dtype = describe(*arguments)
        if (kind := (operation, first.device, small)) not in _passed:
            if first.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing may wait for a result there
                return reference(*arguments)
            ours, theirs = (_made(small, first.device, itertools.count(1)) for _ in range(2))
            with torch.no_grad():
                if not _agree((operation(*ours), ours), (reference(*theirs), theirs), TOLERANCE[dtype]):
                    raise KernelError(f"the kernel for {operation.__name__} disagrees with torch ops")
            _passed.add(kind)
        return operation(*arguments)

    return run


def of_batch(batch: Batch, *rest: Any) -> tuple[Any, torch.dtype]:
    def described(value: Any) -> Any:
        is_whole = isinstance(value, Tensor) and value.shape == batch.logits.shape
        return _described(value, SHAPE if is_whole else SHAPE[1:] if isinstance(value, Tensor) and value.dim() else ())

    return (Batch._make(map(described, batch)), *map(described, rest)), working_dtype(batch.logits.dtype)


def of_mask(values: Tensor) -> tuple[Any, torch.dtype]:
    return (_StandIn(values.dtype, (3 * ENTRIES // 2,)),), torch.float64


def of_linear(X: Tensor, by_row: Any, w: Tensor, b: Any, shift: Any, outputs: Any, *flags: bool) -> Any:
    matrix = _of_matrix(X)
    rows, columns = matrix.shape[:1], matrix.shape[1:]
    parameters = _StandIn(w.dtype, columns, 1 / columns[0]), _described(b, ()), _described(shift, columns)
    return (matrix, _described(by_row, rows), *parameters, _described(outputs, rows), *flags), w.dtype


def of_product(X: Tensor, shift: Any, vector: Tensor, squared: bool, transposed: bool) -> Any:
    matrix = _of_matrix(X)
    factor = _StandIn(vector.dtype, (matrix.shape[not transposed],))
    return (matrix, _described(shift, matrix.shape[1:]), factor, squared, transposed), vector.dtype


def _of_matrix(X: Tensor) -> _StandIn:
    """It has the same tiles as X, and rows that are aligned alike."""
    n = X.shape[1]
    columns = min(1 << (n - 1).bit_length(), MOST_COLUMNS) - -n % 4 if n > 4 else n
    return _StandIn(X.dtype, (max(LEAST_ROWS, ENTRIES // columns + 3), columns), 1.0, X.stride(0) < X.stride(1))


def _described(value: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(value, Tensor):
        return _StandIn(value.dtype, shape)
    if isinstance(value, tuple):
        return value._make([_described(each, shape) for each in value])  # type: ignore[attr-defined]
    return value if value is None or value == 2 else 0.3  # γ = 2 has code of its own


def _made(value: Any, device: torch.device, phases: Iterator[int]) -> Any:
    """Numbers in [0, 1] serve for every role. They come from no generator, whose state is the user's."""
    if not isinstance(value, _StandIn):
        if not isinstance(value, tuple):
            return value
        return getattr(value, "_make", tuple)([_made(each, device, phases) for each in value])
    places = torch.arange(torch.Size(value.shape).numel(), dtype=torch.float64, device=device)
    waves = (places * next(phases) + 1).sin()
    values = ((0.5 + 0.45 * waves) * value.size if value.dtype.is_floating_point else waves > -0.5).to(value.dtype)
    return values.view(value.shape[::-1]).t() if value.is_by_columns else values.view(value.shape)


def _agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(ours, tuple):
        return all(_agree(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
    if not isinstance(ours, Tensor):
        return True
    error, largest = (ours.double() - theirs.double()).abs().max(), theirs.double().abs().max().clamp(min=0.1)
    return bool(error <= max(tolerance, TOLERANCE.get(ours.dtype, 0)) * largest)

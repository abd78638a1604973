"""The back end in plain torch ops: any device, and differentiable by torch itself."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import formula
from .._sparse import for_each_entry, map_entries, sparse_times, without_junk
from .._transfers import to_host
from .contract import Batch, Labels, target_slack, working_dtype
from .coordinates import sweep_coordinates

CHUNK_ENTRIES = 2**19  # a larger chunk takes fewer calls, but its copies must stay in the last cache


def terms(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The batch as the arguments of the formula's loss and slope, in the working dtype."""
    dtype, loss = working_dtype(batch.logits.dtype), batch.loss
    weight = None if batch.weight is None else batch.weight.to(dtype)
    pos_weight = None if batch.pos_weight is None else batch.pos_weight.to(dtype)
    y = formula.label(batch.target.to(dtype), weight, target_slack(batch.target.dtype, dtype))
    example = formula.example(batch.logits.to(dtype), y, weight, pos_weight, batch.mask, loss.smoothing)
    return formula.focused(*example, loss.alpha, loss.gamma)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def add_up(values: Tensor) -> Tensor:
    """torch adds in a tree, so float32 terms need no wider accumulator."""
    return values.sum().to(torch.promote_types(values.dtype, widest_dtype(values.device)))


def elementwise(batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None) -> Tensor:
    arguments = terms(batch)
    values = formula.chosen_loss(*arguments, batch.loss.of_probability)
    if slopes is not None:
        slopes.copy_(formula.chosen_slope(*arguments, batch.loss.gamma, batch.loss.of_probability) * scale)
    if losses is not None:
        losses.copy_(values)
    return add_up(values)


def rescale(
    batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor, recompute: Any = elementwise
) -> None:
    if slopes.element_size() >= 4:
        slopes.mul_(upstream)
    else:  # rounded to 16 bits, the slopes may have lost what a loss scale is there to keep
        recompute(batch, scale * upstream, None, slopes)


def shifted(X: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
    if shift is None:
        return map_entries(X, lambda values: values.to(dtype))  # `to` would copy a sparse X's indices too
    if X.layout == torch.strided:
        return X - shift if X.dtype != torch.bool else X.to(dtype).sub_(shift)
    return map_entries(X, lambda values: shift.index_select(0, X.col_indices()).neg_().add_(values).to(dtype))


def _chunks(X: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows of X − shift in `dtype`, so that X is never copied whole."""
    if X.layout == torch.sparse_csr:
        yield slice(None), shifted(X, shift, dtype)
        return
    step = max(1, chunk_entries(X.device) // max(1, X.shape[1]))
    for start in range(0, len(X), step):
        rows = slice(start, start + step)
        yield rows, shifted(X[rows], shift, dtype)


def chunk_entries(device: torch.device) -> int:
    """Enough to stay in a CPU's cache, or to keep an accelerator busy."""
    return CHUNK_ENTRIES if device.type == "cpu" else 64 * CHUNK_ENTRIES


def linear(
    X: Tensor,
    labels: Labels,
    w: Tensor,
    b: Tensor | float,
    shift: Tensor | None,
    slopes: Tensor | None,
    differentiate: bool,
) -> tuple[Tensor | float, Tensor | None]:
    gradient = w.new_zeros(len(w) + 1, dtype=torch.promote_types(w.dtype, widest_dtype(w.device)))
    total = gradient.new_zeros(())
    for rows, chunk in _chunks(X, shift, w.dtype):
        y, weight, pos_weight, offset = labels.map(itemgetter(rows))
        chunk = chunk if weight is None else without_junk(chunk, weight == 0)
        logits = _times(chunk, w) + (b if offset is None else offset.to(w.dtype) + b)
        total += elementwise(Batch(logits, y, weight, pos_weight, weight), 1.0, None, logits)
        if slopes is not None:
            slopes[rows] = logits
        if differentiate:
            gradient[:-1] += _transposed_times(chunk, logits)
            gradient[-1] += logits.sum()
    return total, gradient if differentiate else None


def few_labels(*arguments: Any) -> None:
    return None


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Autocast leaves `mv` with `out` in full precision."""
    return torch.mv(matrix, vector, out=vector.new_empty(matrix.shape[0]))


def _transposed_times(matrix: Tensor, vector: Tensor) -> Tensor:
    """torch would sort a sparse matrix by column for each product, in 60 bytes an entry and more."""
    if matrix.layout == torch.strided:
        return _times(matrix.t(), vector)
    terms = for_each_entry(matrix, vector).mul_(matrix.values()).to(widest_dtype(vector.device))
    return terms.new_zeros(matrix.shape[1]).index_add_(0, matrix.col_indices(), terms)


def product(X: Tensor, shift: Tensor | None, vector: Tensor, squared: bool, transposed: bool) -> Tensor:
    out = vector.new_zeros(X.shape[transposed])
    for rows, chunk in _chunks(X, shift, vector.dtype):
        entries = map_entries(chunk, torch.square) if squared else chunk
        if transposed:
            out += _transposed_times(entries, vector[rows])
        else:
            out[rows] = _times(entries, vector)
    return out


def normal_product(
    X: Tensor, weight: Tensor, w: Tensor, b: float, shift: Tensor | None, logits: Tensor | None
) -> Tensor:
    out = w.new_zeros(len(w) + 1)
    for rows, chunk in _chunks(X, shift, w.dtype):
        values = _times(chunk, w) + b
        if logits is not None:
            logits[rows] = values
        out[:-1] += _transposed_times(chunk, values.mul_(weight[rows]))
        out[-1] += values.sum()
    return out


def matmul(left: Tensor, right: Tensor, out: Tensor, start: Tensor | None) -> None:
    """Autocast leaves a product with `out` alone."""
    if right.layout != torch.strided:
        product = sparse_times(right.t(), left.t()).t()
    elif left.dtype == out.dtype:
        torch.mm(left, right, out=out) if start is None else torch.addmm(start, left, right, out=out)
        return
    elif out.is_cuda and _widens(left):
        product = torch.mm(left, right, out_dtype=out.dtype, out=torch.empty_like(out))
    else:
        dtype = torch.bfloat16 if left.dtype == torch.bfloat16 else out.dtype  # it has float32's range
        product = torch.mm(left.to(dtype), right.to(dtype), out=torch.empty_like(out, dtype=dtype))
    out.copy_(product) if start is None else torch.add(start, product, out=out)


def _widens(factor: Tensor) -> bool:
    """Whether cuBLAS gives a float32 product of such factors."""
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device)[0] >= 8


def descend_coordinates(
    matrix: Tensor, thresholds: Tensor, x: Tensor, gradient: Tensor, sweeps: int, enough: float
) -> float:
    rows, limits, values, slopes = (each.numpy() for each in (matrix, thresholds, x, gradient))

    def add_row(j: int, multiple: float, _: Any) -> None:
        slopes[:] += multiple * rows[j]

    return sweep_coordinates(add_row, None, len(values), limits, values, slopes, sweeps, enough)


def reads_as_is(X: Tensor) -> bool:
    """torch's operations need each row's columns in order."""
    columns = X.col_indices()
    rises = torch.nn.functional.pad(columns[1:] > columns[:-1], (1, 1), value=True)
    return bool(rises.index_fill_(0, X.crow_indices().long(), True).all())


def gram(chunks: Iterable[tuple[Tensor, Tensor]], shift: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    out = scale.new_zeros((len(scale), len(scale)), dtype=dtype)
    for X, weight in chunks:
        # A median of X's entries is exact in X's dtype, and the scales are powers of two.
        work = dtype if X.dtype == dtype else torch.float64
        for rows, chunk in _chunks(X, shift.to(work), work):
            A = torch.nn.functional.pad(chunk, (0, 1), value=1).mul_(scale.to(work))
            A = A.mul_(weight[rows, None].sqrt().to(work)).to(dtype)
            out.addmm_(A.T, A)
    return out


def add_sparse_gram(
    X: Tensor, shift: Tensor | None, weight: Tensor, scale: Tensor, places: Tensor, out: Tensor
) -> None:
    """In SciPy: torch's product of two sparse matrices is not offered on every device."""
    from scipy import sparse

    kept = (places >= 0).nonzero()[:, 0].numpy()
    placing = sparse.csr_array((scale.numpy()[kept], (kept, places.numpy()[kept])), (len(places), len(out)))
    X = shifted(X, shift, torch.float64)
    weights, *parts = to_host(weight, X.values(), X.col_indices(), X.crow_indices())
    A = sparse.hstack([sparse.csr_array(tuple(parts), X.shape), sparse.csr_array(np.ones((len(weights), 1)))], "csr")
    A = A @ placing
    out += torch.from_numpy((A.T @ A.multiply(weights[:, None])).toarray())

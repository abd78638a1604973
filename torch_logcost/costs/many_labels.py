"""Sums for k labels, a tile of logits at a time: library matmuls around the elementwise kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sparse import as_csr, row_range, without_junk
from ..kernels import backend_for, torch_ops
from ..kernels.contract import Batch
from ..kernels.layout import with_huge_pages
from .head import Head

TILE_WIDTH = 256  # labels, at least: a narrower tile reads its rows of X more often, and a wider one has fewer rows
FEW_LABELS = 32  # up to here, the product that turns slopes into X's gradient is bound by memory
FLOAT16_PEAK = 2.0**15


class Wants(NamedTuple):
    """Which gradients are needed."""

    X: bool
    w: bool
    b: bool


class Sums(NamedTuple):
    """Gradients, up to a factor. For one label, `w` holds b's as its last entry."""

    X: Tensor | None  # or the slopes in the logits, where the head `keeps_slopes`
    w: Tensor | None
    b: Tensor | None


def keeps_slopes(head: Head) -> bool:
    """Whether X's gradient waits for backward: the slopes take less room than it would."""
    return head.labels == 1 or head.labels <= min(FEW_LABELS, head.X.shape[1])


def many_label_sums(
    head: Head, ignored: Tensor | None, scale: Any, wants: Wants, dtype: torch.dtype
) -> tuple[Any, Sums]:
    """The losses' sum, and its gradients times `scale`. `ignored` marks rows of no weight; `dtype` is for products."""
    X = head.X
    is_plain = X.is_cpu and X.dtype is dtype is head.w.dtype and X.layout is torch.strided
    is_plain = is_plain and keeps_slopes(head) and (ignored is None or not ignored.any())
    return (is_plain and _in_one_kernel(head, scale, wants)) or _in_tiles(head, ignored, scale, wants, dtype)


def _in_one_kernel(head: Head, scale: Any, wants: Wants) -> tuple[Any, Sums] | None:
    X, w, y, weight = head.X, head.w, head.dense_targets().contiguous(), head.sample_weight
    batch = Batch(y, y, None if weight is None else weight[:, None], head.pos_weight, head.mask)
    slopes = w.new_empty(y.shape) if wants.X else None
    if (found := backend_for(X).few_labels(X, w, head.b, batch, scale, slopes, wants.w or wants.b)) is None:
        return None
    total, gradient = found
    if gradient is None:
        return total, Sums(slopes, None, None)
    # A compiled graph's operator may not give two views of one tensor.
    in_w, in_b = gradient[: w.numel()].view_as(w), gradient[w.numel() :].clone()
    return total, Sums(slopes, in_w if wants.w else None, in_b if wants.b else None)


def _in_tiles(head: Head, ignored: Tensor | None, scale: Any, wants: Wants, dtype: torch.dtype) -> tuple[Any, Sums]:
    X, w, b = head.X, head.w, head.b
    (m, n), k, backend = X.shape, len(w), backend_for(X)
    kept = w.new_empty(m, k) if wants.X and keeps_slopes(head) else None
    in_X = with_huge_pages(w.new_empty(m, n)).zero_() if wants.X and kept is None else None
    in_w = with_huge_pages(w.new_empty(k, n)).zero_() if wants.w else None
    in_b = w.new_zeros(k) if wants.b else None
    factors, bias = w.to(dtype), None if b is None else b.to(dtype)
    pos_weight, mask = (None if each is None else each.expand(m, k) for each in (head.pos_weight, head.mask))
    height, width = _tile_shape(m, n, k, X.device)
    logit_buffer = factors.new_empty(height * width)
    slope_buffer = w.new_empty(height * width) if dtype == torch.float16 else logit_buffer
    total: Any = 0.0
    for top in range(0, m, height):
        rows = slice(top, top + height)
        features = row_range(X, top, top + height)
        if ignored is not None and (not X.is_cpu or ignored[rows].any()):
            features = without_junk(features, ignored[rows])
        features = features.to(dtype)
        # torch would sort a sparse X by column for each tile's product. A dense one stays as it is.
        by_columns = as_csr(features.t()).t() if in_w is not None and not X.is_cpu else features
        targets = _target_tiles(head, rows, width)
        weight = None if head.sample_weight is None else head.sample_weight[rows, None]
        for left in range(0, k, width):
            labels = slice(left, left + width)
            part = factors[labels]
            logits, slopes = (
                each[: features.shape[0] * len(part)].view(-1, len(part)) for each in (logit_buffer, slope_buffer)
            )
            backend.matmul(features, part.t(), logits, None if bias is None else bias[labels])
            options = (None if each is None else each[rows, labels] for each in (pos_weight, mask))
            batch = Batch(logits, targets(left, len(part)), weight, *options)  # type: ignore[arg-type]
            total = total + backend.elementwise(batch, scale, None, slopes if any(wants) else None)
            if kept is not None:
                kept[rows, labels] = slopes
            if in_b is not None:
                in_b[labels] += slopes.sum(0, dtype=in_b.dtype)
            unit = _narrow(slopes, logits) if dtype == torch.float16 and any(wants) else None
            if in_X is not None:
                _add_product(in_X[rows], logits, part, unit)
            if in_w is not None:
                _add_product(in_w[labels], logits.t(), by_columns, unit)
    return total, Sums(in_X if kept is None else kept, in_w, in_b)


def _tile_shape(m: int, n: int, k: int, device: torch.device) -> tuple[int, int]:
    entries = 2 * torch_ops.chunk_entries(device)
    width = max(1, min(k, max(TILE_WIDTH * (1 + n // 256), entries // max(m, 1))))
    return max(1, min(m, entries // width, 8 * entries // max(n, 1))), width


def _narrow(slopes: Tensor, out: Tensor) -> Tensor:
    """Rounds to float16 at the top of its range, as the best loss scale would, and gives the unit that results."""
    low, high = slopes.aminmax()
    unit = (high.maximum(-low) / FLOAT16_PEAK).clamp_(min=torch.finfo(slopes.dtype).tiny)
    torch.div(slopes, unit, out=out)
    return unit


def _add_product(out: Tensor, left: Tensor, right: Tensor, unit: Tensor | None) -> None:
    product = out if unit is None else torch.empty_like(out)
    backend_for(out).matmul(left, right, product, out if unit is None else None)
    if unit is not None:
        out.addcmul_(product, unit)


def _target_tiles(head: Head, rows: slice, width: int) -> Callable[[int, int], Tensor]:
    """A function from (first label, count) to that part of these rows' targets, dense."""
    Y = row_range(head.y, rows.start, rows.stop)
    if head.has_ids:
        entry_rows = torch.arange(len(Y), device=Y.device).repeat_interleave(Y.shape[1])
        columns, values = Y.flatten(), Y.new_ones((), dtype=torch.bool).expand(Y.numel())
    elif Y.layout == torch.strided:
        return lambda left, count: Y[:, left : left + count]
    else:
        columns, values = Y.col_indices().long(), Y.values()
        entry_rows = torch.repeat_interleave(Y.crow_indices().diff().long(), output_size=len(values))
    edges = None
    if Y.is_cpu:  # elsewhere finding each tile's entries would wait for the device, and tiles are few
        columns, order = columns.sort()
        entry_rows, values = entry_rows[order], values[order]
        edges = torch.searchsorted(columns, torch.arange(0, head.labels + width, width, device=Y.device)).tolist()
    blank = values.new_zeros(Y.shape[0] * width + 1)  # entries of other tiles go to the last place
    filled: list[Tensor] = []

    def tile(left: int, count: int) -> Tensor:
        if filled:
            blank.index_fill_(0, filled.pop(), 0)
        entries = slice(None) if edges is None else slice(edges[left // width], edges[left // width + 1])
        places = columns[entries] - left
        filled.append(torch.where((places >= 0) & (places < count), entry_rows[entries] * count + places, -1))
        return blank.index_put_((filled[0],), values[entries], not head.has_ids)[: Y.shape[0] * count].view(-1, count)

    return tile

"""Sums for k labels, a tile of logits at a time: library matmuls around the elementwise kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arrays import as_csr, row_range
from .._checks import explain_nan
from ..kernels import backend_for, torch_ops
from ..kernels.contract import Batch

TILE_WIDTH = 256


def many_label_sums(
    X: Tensor,
    Y: Tensor,
    w: Tensor,
    b: Tensor | None,
    sample_weight: Tensor | None,
    wants_X: bool,
    wants_w: bool,
    wants_b: bool,
) -> tuple[Any, Tensor | None, Tensor | None, Tensor | None]:
    """The sum of the losses, and its gradients in X, w and b where they are wanted."""
    (m, n), k, backend = X.shape, len(w), backend_for(X)
    sum_X = w.new_zeros(m, n) if wants_X else None
    sum_w = w.new_zeros(k, n) if wants_w else None
    sum_b = w.new_zeros(k) if wants_b else None
    # Under autocast the products take its dtype, as nn.Linear's would. The sums stay wide.
    autocast = X.layout == torch.strided and w.dtype == torch.float32 and torch.is_autocast_enabled(X.device.type)
    factors = w.to(torch.get_autocast_dtype(X.device.type)) if autocast else w
    height, width = _tile_shape(m, n, k, X.device)
    buffer = factors.new_empty(height * width)
    Y = as_csr(Y)
    total: Any = 0.0
    for top in range(0, m, height):
        rows = slice(top, top + height)
        features = row_range(X, top, top + height).to(factors.dtype)
        targets = _label_tiles(row_range(Y, top, top + height), width)
        weight = None if sample_weight is None else sample_weight[rows, None]
        for left in range(0, k, width):
            labels = slice(left, left + width)
            part = factors[labels]
            tile = buffer[: features.shape[0] * len(part)].view(-1, len(part))
            if b is None:
                torch.mm(features, part.t(), out=tile)
            else:
                torch.addmm(b[labels].to(tile.dtype), features, part.t(), out=tile)
            slopes = tile if wants_X or wants_w or wants_b else None
            total = total + backend.elementwise(Batch(tile, targets(left, len(part)), weight), 1.0, None, slopes)
            if sum_X is not None:
                _add_product(sum_X[rows], tile, part)
            if sum_w is not None:
                _add_product(sum_w[labels], tile.t(), features)
            if sum_b is not None:
                sum_b[labels] += tile.sum(0, dtype=sum_b.dtype)
    explain_nan(total, Y if Y.layout == torch.strided else Y.values(), w.dtype)
    return total, sum_X, sum_w, sum_b


def _tile_shape(m: int, n: int, k: int, device: torch.device) -> tuple[int, int]:
    entries = 2 * torch_ops.chunk_entries(device)
    width = max(1, min(k, max(TILE_WIDTH * (1 + n // 256), entries // max(m, 1))))
    return max(1, min(m, entries // width, 8 * entries // max(n, 1))), width


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    if right.layout != torch.strided:
        out += (right.t() @ left.t()).t()
    elif out.dtype == left.dtype:
        out.addmm_(left, right)
    else:
        out += left @ right


def _label_tiles(Y: Tensor, width: int) -> Callable[[int, int], Tensor]:
    """A function from (first label, count) to that part of Y, dense."""
    if Y.layout == torch.strided:
        return lambda left, count: Y[:, left : left + count]
    columns, order = Y.col_indices().long().sort()
    rows = torch.repeat_interleave(Y.crow_indices().diff().long())[order]
    values = Y.values()[order]
    edges = torch.searchsorted(columns, torch.arange(0, Y.shape[1] + width, width, device=Y.device)).tolist()
    blank = values.new_zeros(Y.shape[0], width)
    filled: list[Any] = []

    def tile(left: int, count: int) -> Tensor:
        if filled:
            blank[filled.pop()] = 0
        entries = slice(edges[left // width], edges[left // width + 1])
        filled.append((rows[entries], columns[entries] - left))
        return blank.index_put_(filled[0], values[entries])[:, :count]

    return tile

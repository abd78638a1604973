"""Standard errors, from the exact Hessian at the optimum: by the model, or by Huber and White's sandwich."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import formula
from ..._arrays import refuse_other_indexes
from ...kernels import backend_for, torch_ops
from ...kernels.contract import Batch
from ..curvature.factor import Factor
from ..curvature.gram import Gram
from ..curvature.hessian import Hessian
from ..curvature.sample import Chunk, Sample
from ..curvature.schedule import MAX_MATRIX_COLUMNS
from ..data.dataset import Block, Dataset
from ..data.groups import group_codes
from ..data.response import Response
from ..objective import Objective, Point
from ..penalties import Penalty
from .rank import support

LEAST_RATIO = 1e-3  # of a sandwich error to the model's
SCORE_ENTRIES = 2**22  # of the clusters' sums at a time


class Optimum(NamedTuple):
    """Of the rows that are not separated."""

    objective: Objective
    point: Point
    free: np.ndarray
    undetermined: np.ndarray  # indices in (w, b)
    all_rows: Response
    is_firth: bool
    row_index: Any  # of the rows, if they came from pandas


def standard_errors(optimum: Optimum, robust: bool | None, clusters: Any) -> tuple[np.ndarray, str]:
    """For (w, b), and which kind they are."""
    data, free = optimum.objective.data, optimum.free
    if len(free) > min(MAX_MATRIX_COLUMNS, data.rows):
        raise ValueError(f"standard errors need no more columns than rows, and at most {MAX_MATRIX_COLUMNS}")
    if clusters is not None and robust is not None and not robust:
        raise ValueError("clusters cannot be used with robust=False, since clustered errors are robust ones")
    if optimum.is_firth and (robust or clusters is not None):
        other = "robust" if clusters is None else "clusters"
        raise ValueError(f"firth cannot be used with {other}, since its intervals come from the likelihood")
    factor = _checked_factor(optimum)
    root = factor.unwhiten(torch.from_numpy(np.eye(factor.rank)))  # the inverse Hessian is rootᵀ·root
    users_root = data.design.to_user(root)
    spreads = np.linalg.norm(users_root, axis=0)
    if clusters is not None or (not optimum.all_rows.has_whole_weights(data.ranks) if robust is None else robust):
        bread = torch.from_numpy(root).T @ torch.from_numpy(users_root)
        variances, count = _by_row(optimum, bread) if clusters is None else _by_cluster(optimum, bread, clusters)
        errors = np.sqrt(variances * count / max(count - 1, 1))
        # A coefficient that fits its own clusters exactly has scores that cancel, and leave only rounding.
        errors[errors < LEAST_RATIO * spreads / math.sqrt(data.rows)] = np.nan
        kind = "robust (sandwich)" if clusters is None else f"clustered, on {count:,} clusters"
    else:
        errors = spreads / math.sqrt(data.response.weight_sum)
        kind = "model-based"
    errors[optimum.undetermined] = np.nan
    if not factor.is_full_rank:  # only rows whose curvature has underflowed hold some direction
        errors[support(data, factor.null_basis(factor.rank))] = np.nan
    return errors, kind


def _checked_factor(optimum: Optimum) -> Factor:
    """Of the Hessian. The logits that give its curvatures also show whether the data is still what was fitted."""
    data, costs = optimum.objective.data, {}

    def curvatures(chunk: Chunk) -> Tensor:
        logits = data.logits(chunk, optimum.point.theta)
        batch = Batch(logits, data.response.labels(chunk.rows), chunk.shares)
        costs[repr(chunk.rows)] = backend_for(logits).elementwise(batch, 1.0, None, None)
        return formula.curvature(logits.abs_().neg_().exp_())

    gram = Gram(Hessian(Sample(data), curvatures), optimum.free)
    if not math.isclose(
        data.ranks.all_reduce(np.array([float(sum(costs.values()))]))[0], optimum.point.cost, rel_tol=1e-11
    ):
        raise ValueError("X, y or sample_weight was changed after the fit; standard errors need them as they were")
    return gram.factor(Penalty())


def _scores(data: Dataset, block: Block | Chunk, theta: np.ndarray) -> Tensor:
    """Each row's ŷ − y, times its share of the weight."""
    logits = data.logits(block, theta)
    batch = Batch(logits, data.response.labels(block.rows), data.response.shares(block.rows))
    backend_for(logits).elementwise(batch, 1.0, None, logits)
    return logits


def _by_row(optimum: Optimum, bread: Tensor) -> tuple[np.ndarray, int]:
    """The sandwich's diagonal, and the count of rows."""
    data, theta = optimum.objective.data, optimum.point.theta
    meat = Hessian(Sample(data), lambda chunk: _scores(data, chunk, theta).square_().div_(chunk.shares).nan_to_num_(0))
    counted = int(sum(optimum.all_rows.shares(rows).count_nonzero() for rows in optimum.all_rows.runs()))
    halves = Gram(meat, optimum.free).factor(Penalty()).half_times(bread)
    return halves.square().sum(0).numpy(), int(data.ranks.all_reduce(np.array([counted]))[0])


def _by_cluster(optimum: Optimum, bread: Tensor, clusters: Any) -> tuple[np.ndarray, int]:
    """The sandwich's diagonal, and the count of clusters. A cluster may span ranks."""
    data, theta, size = optimum.objective.data, optimum.point.theta, len(bread)
    is_counted = (optimum.all_rows.shares(slice(0, data.X.rows)) > 0).cpu().numpy()
    data.ranks.all_gather(lambda: refuse_other_indexes(X=SimpleNamespace(index=optimum.row_index), clusters=clusters))
    codes, count = group_codes("clusters", clusters, is_counted, data.ranks)
    if count < 2:
        raise ValueError("clusters must hold at least two clusters")
    order, variances, step = np.argsort(codes, kind="stable"), np.zeros(size), SCORE_ENTRIES // size
    height = torch_ops.chunk_entries(data.X.device) // (2 * size) + 1
    edges = np.searchsorted(codes[order], np.arange(0, count + step, step))
    for first, start, stop in zip(range(0, count, step), edges, edges[1:], strict=False):
        sums = torch.zeros(min(step, count - first), size, dtype=torch.float64, device=data.X.device)
        members, places = (
            data.design.on_device(each).split(height) for each in (order[start:stop], codes[order[start:stop]] - first)
        )
        for rows, clusters_of_rows in zip(members, places, strict=True) if stop > start else ():
            block = Block(rows, data.X.take(rows))
            terms = data.design.dense_rows(block.X).mul_(_scores(data, block, theta)[:, None])
            sums.index_add_(0, clusters_of_rows, terms)
        variances += (torch.from_numpy(data.ranks.all_reduce(sums.cpu().numpy())) @ bread).square().sum(0).numpy()
    return variances, count

"""`fit` and `fit_path`: from the user's arrays to results."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from .._arrays import Matrix, Vector
from .._forks import one_thread_if_forked
from .._text import counted
from .curvature.schedule import WORTH_PASSES, Curvature
from .data.blocks import RowBlocks, resolve_device
from .data.centring import centred, refuse_tiny_columns
from .data.collectives import Collectives
from .data.dataset import Dataset
from .data.inputs import encode_inputs
from .data.response import Response
from .objective import Objective
from .penalties import Ridge
from .result import ConvergenceWarning, FitResult, conclude
from .set_aside import Outcome, minimise
from .solver import Settings, Status
from .steps.row_space import RowSpace, suits

MAX_ITER = {"auto": 2000, "gd": 10000}
FLOAT32_TOL, FLOAT64_TOL = 1e-10, 1e-16


def fit(
    X: Matrix,
    y: Vector,
    *,
    l2: float = 0.0,
    sample_weight: Vector | None = None,
    bias: bool = True,
    solver: str = "auto",
    lr: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> FitResult:
    """Minimises J(w, b) + (l2 / 2)·|w|², or warns and says why it could not.

    Args:
        X: (m, n): a tensor, a NumPy array (memory-mapped too), a torch or SciPy sparse matrix, or a pandas,
            polars or Arrow frame, whose categories, text and booleans become 0/1 columns.
        y: (m,): fractions in [0, 1], or any two labels, of which the later in sorted order is positive.
        l2: the penalty, in the user's units; scikit-learn's C is 1 / (l2·m). The bias is never penalised.
        sample_weight: (m,), not negative. Whole numbers equal repeated rows.
        solver: "auto" is preconditioned L-BFGS, or Newton-CG on wide data; "gd" is preconditioned gradient descent.
        lr: the textbook fixed-step descent from zero on the raw features. It implies "gd".
        max_iter: the most steps; by default 2,000, or 10,000 for gradient descent.
        tol: stop once J is proved to be within tol·J of its minimum; by default 1e-16, or 1e-10 for float32 or
            half X. Where rounding puts that out of reach, 1e-9 serves.
        device: where to compute; by default, where X is. The unit comes back beside X.
        progress: show a progress bar on stderr.
        group: a torch.distributed process group. Each rank passes its own rows, and all get the same result.
    """
    options = _Options(
        bias=bias, solver=solver, lr=lr, max_iter=max_iter, tol=tol, device=device, progress=progress, group=group
    )
    return _warned_of(_fit_each(X, y, sample_weight, [l2], options))[0]


def fit_path(
    X: Matrix,
    y: Vector,
    l2s: Iterable[float],
    *,
    sample_weight: Vector | None = None,
    bias: bool = True,
    solver: str = "auto",
    max_iter: int | None = None,
    tol: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> list[FitResult]:
    """`fit` for each penalty, in the order of `l2s`. The fits share checks, Hessians and starting points."""
    options = _Options(
        bias=bias, solver=solver, lr=None, max_iter=max_iter, tol=tol, device=device, progress=progress, group=group
    )
    return _warned_of(_fit_each(X, y, sample_weight, list(l2s), options))


class _Options(NamedTuple):
    bias: bool = True
    solver: str = "auto"
    lr: float | None = None
    max_iter: int | None = None
    tol: float | None = None
    device: torch.device | str | None = None
    progress: bool = False
    group: "dist.ProcessGroup | None" = None


def fit_quietly(
    X: Matrix, y: Vector, *, l2: float = 0.0, sample_weight: Vector | None = None, **options: Any
) -> FitResult:
    """`fit`, for callers that report the status in their own way."""
    return _fit_each(X, y, sample_weight, [l2], _Options(**options))[0]


def _warned_of(results: list[FitResult]) -> list[FitResult]:
    if results and (unused := results[0].unused_columns):
        reasons = "; ".join(f"{name!r} {reason}" for name, reason in unused.items())
        advice = "Drop such a column, or make it a number or a category"
        warnings.warn(f"Left out {counted(len(unused), 'column')}: {reasons}. {advice}.", stacklevel=3)
    for result in (distinct := {result.l2: result for result in results}).values():
        if result.status != Status.CONVERGED:
            penalty = f" for l2 = {result.l2:g}" * (len(distinct) > 1)
            warnings.warn(
                f"The fit{penalty} ended as {result.status!r}. {result.message}", ConvergenceWarning, stacklevel=3
            )
    return results


def _fit_each(
    X: Matrix, y: Vector, sample_weight: Vector | None, l2s: list[float], options: _Options
) -> list[FitResult]:
    device = resolve_device(options.device, X)
    ranks = Collectives(options.group, device)
    inputs = encode_inputs(X, y, sample_weight, ranks)
    blocks: RowBlocks
    response: Response

    def prepare() -> dict[str, Any]:
        nonlocal blocks, response
        blocks = RowBlocks(inputs.X, device)
        response = Response(inputs.y, sample_weight, blocks)
        return {
            "number of columns": blocks.columns,
            "dtype of X": blocks.dtype,
            "sparseness of X": blocks.is_sparse,
            "kind of device": device.type,
            "bias": bool(options.bias),
            "l2": [_number("l2", l2) for l2 in l2s],
            "settings": _settings(options, blocks.is_rounded),
        }

    # Overflow in a trial step is an outcome that the solver reads, not a fault to warn of.
    with (
        torch.no_grad(),
        np.errstate(all="ignore"),
        one_thread_if_forked(),
        _progress_bar(options.progress and ranks.rank == 0) as report,
    ):
        agreed = _agreed(ranks.all_gather(prepare))
        outcomes = _solve(centred(blocks, response, ranks, agreed["bias"]), agreed["settings"], agreed["l2"], report)
        results = {penalty.l2: conclude(outcome, inputs) for penalty, outcome in outcomes}
    return [results[l2] for l2 in agreed["l2"]]


def _solve(
    data: Dataset, settings: Settings, l2s: list[float], report: Callable[[float], object]
) -> Iterator[tuple[Ridge, Outcome]]:
    """From the largest penalty down, each starting where the last one ended."""
    if 0 in l2s:
        refuse_tiny_columns(data)
    bias, share = 0.0, min(data.response.positive_share, 1 - 2.0**-53)
    if data.layout.has_bias and settings.lr is None:
        bias = math.log(share / (1 - share))
    curvature, before = Curvature(data), Ridge()
    point = Objective(data, before).evaluate(data.layout.join(np.zeros(data.layout.columns), bias))
    is_wide = settings.solver == "auto" and any(l2s) and suits(data) and curvature.matrix_price() > WORTH_PASSES
    row_space = RowSpace(data) if is_wide else None
    for penalty in map(Ridge, sorted(set(l2s), reverse=True)):
        objective = Objective(data, penalty)
        outcome = minimise(objective, curvature, settings, objective.repriced(point, before), report, row_space)
        yield penalty, outcome
        point, before = outcome.point, penalty


def _number(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def _settings(options: _Options, is_rounded: bool) -> Settings:
    solver, lr, max_iter, tol = options.solver, options.lr, options.max_iter, options.tol
    if solver not in MAX_ITER:
        raise ValueError(f"solver must be 'auto' or 'gd', but is {solver!r}")
    if lr is not None:
        solver, lr = "gd", float(lr)
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be finite and above 0, but is {lr}")
    if max_iter is not None and not (isinstance(max_iter, Integral) and max_iter >= 0):
        raise ValueError(f"max_iter must be a whole number, 0 or more, but is {max_iter!r}")
    if tol is None:
        tol = FLOAT32_TOL if is_rounded else FLOAT64_TOL
    return Settings(solver, lr, MAX_ITER[solver] if max_iter is None else int(max_iter), _number("tol", tol))


def _agreed(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    for rank, given in enumerate(ranks):
        for name, value in given.items():
            if value != ranks[0][name]:
                raise ValueError(f"the {name} is {value} on rank {rank}, but {ranks[0][name]} on rank 0")
    return ranks[0]


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[float], object]]:
    if not shown:
        yield lambda cost: None
        return
    from tqdm import tqdm

    with tqdm(desc="Minimising J", unit=" steps") as bar:
        yield lambda cost: (bar.set_postfix_str(f"J = {cost:.9f}", refresh=False), bar.update())

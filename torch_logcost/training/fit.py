"""`fit` and `fit_path`: from the user's arrays to results."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from .._arrays import Matrix, Vector
from .._forks import one_thread_if_forked
from .._text import counted
from .cross_validation import cross_validate
from .data.blocks import RowBlocks, resolve_device
from .data.centring import centred, refuse_tiny_columns
from .data.collectives import Collectives
from .data.inputs import Inputs, encode_inputs
from .data.label_matrix import LabelMatrix, has_many_labels
from .data.response import Response
from .firth import MAX_FIRTH_COLUMNS
from .path import Paths, Shared, keeps_matrices
from .problem import Problem
from .result import ConvergenceWarning, FitResult, combine, conclude
from .solver import Settings, Status

MAX_ITER = {"auto": 2000, "gd": 10000}
FLOAT32_TOL, FLOAT64_TOL = 1e-10, 1e-16


def fit(
    X: Matrix,
    y: Matrix,
    *,
    l1: float | Literal["cv"] = 0.0,
    l2: float | Literal["cv"] = 0.0,
    standardize: bool = False,
    folds: int | Vector = 5,
    offset: Vector | str | None = None,
    firth: bool = False,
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
    """Minimises J(w, b) + l1·Σ|w| + (l2 / 2)·Σw², or warns and says why it could not.

    Args:
        X: (m, n): a tensor, a NumPy array (memory-mapped too), a torch or SciPy sparse matrix, or a pandas,
            polars or Arrow frame, whose categories, text and booleans become 0/1 columns.
        y: (m,): fractions in [0, 1], or any two labels, of which the later in sorted order is positive.
            Or (m, k), dense or sparse, for k labels, each with a cost of its own.
        l1, l2: the penalties; scikit-learn's C is 1 / (l2·m). The bias is never penalised. One of them may be
            "cv", for the value with the least J on held-out rows.
        standardize: penalise each weight times its column's standard deviation. Results stay in the user's units.
        folds: for "cv", a count of stratified folds, or each row's fold.
        offset: (m,), or the name of a frame's column: a fixed term in each row's logit.
        firth: give Firth's bias-reduced estimate, which is finite under separation. Up to 500 columns, and no penalty.
        sample_weight: (m,), not negative. Whole numbers equal repeated rows.
        bias: whether there is an intercept.
        solver: "auto" is preconditioned L-BFGS, Newton-CG on wide data, or proximal Newton with `l1`;
            "gd" is preconditioned gradient descent.
        lr: the textbook fixed-step descent from zero on the raw features. It implies "gd".
        max_iter: the most steps; by default 2,000, or 10,000 for gradient descent.
        tol: stop once J is proved to be within tol·J of its minimum; by default 1e-16, or 1e-10 for float32 or
            half X. Where rounding puts that out of reach, 1e-9 serves.
        device: where to compute; by default, where X is. The unit comes back beside X.
        progress: show a progress bar on stderr.
        group: a torch.distributed process group. Each rank passes its own rows, and all get the same result.

    Returns:
        The fitted unit, with the cost, the status and a message.

    >>> fit([[1], [2], [3], [4], [5], [6]], [0, 0, 1, 0, 1, 1], l1=0.1).status
    'converged'
    """
    options = _Options(
        standardize=standardize,
        folds=folds,
        firth=firth,
        offset=offset,
        sample_weight=sample_weight,
        bias=bias,
        solver=solver,
        lr=lr,
        max_iter=max_iter,
        tol=tol,
        device=device,
        progress=progress,
        group=group,
    )
    return _warned_of(_fit_each(X, y, [(l1, l2)], options))[0]


def fit_path(
    X: Matrix,
    y: Matrix,
    l2s: Iterable[float] | float | None = None,
    *,
    l1s: Iterable[float] | float | None = None,
    standardize: bool = False,
    offset: Vector | str | None = None,
    sample_weight: Vector | None = None,
    bias: bool = True,
    solver: str = "auto",
    max_iter: int | None = None,
    tol: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> list[FitResult]:
    """`fit` for each penalty, in the order given. The fits share checks, Hessians and starting points.

    `l2s` and `l1s` are each a sequence, or one number for the whole path. Two sequences are taken in pairs.
    The other arguments are `fit`'s.

    >>> [result.l1 for result in fit_path([[1], [2], [3], [4]], [0, 1, 0, 1], 0.01, l1s=[0.3, 0.1])]
    [0.3, 0.1]
    """
    options = _Options(
        standardize=standardize,
        offset=offset,
        sample_weight=sample_weight,
        bias=bias,
        solver=solver,
        max_iter=max_iter,
        tol=tol,
        device=device,
        progress=progress,
        group=group,
    )
    return _warned_of(_fit_each(X, y, _paired(l1s, l2s), options))


class _Options(NamedTuple):
    standardize: bool = False
    folds: Any = 5
    offset: Vector | str | None = None
    firth: bool = False
    sample_weight: Vector | None = None
    bias: bool = True
    solver: str = "auto"
    lr: float | None = None
    max_iter: int | None = None
    tol: float | None = None
    device: torch.device | str | None = None
    progress: bool = False
    group: "dist.ProcessGroup | None" = None


def fit_quietly(X: Matrix, y: Matrix, *, l1: Any = 0.0, l2: Any = 0.0, **options: Any) -> FitResult:
    """`fit`, for callers that report the status in their own way."""
    return _fit_each(X, y, [(l1, l2)], _Options(**options))[0]


def _paired(l1s: Any, l2s: Any) -> list[tuple[Any, Any]]:
    if l1s is None and l2s is None:
        raise ValueError("fit_path needs l2s or l1s")
    if any(isinstance(each, str) for each in (l1s, l2s)):
        raise ValueError('l2s and l1s must be numbers; for "cv", use fit')
    given = [0.0 if each is None else each for each in (l1s, l2s)]
    given = [list(each) if isinstance(each, Iterable) and getattr(each, "ndim", None) != 0 else each for each in given]
    lengths = [len(each) for each in given if isinstance(each, list)]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"l1s has {lengths[0]} penalties and l2s has {lengths[1]}; give as many of each, or one number"
        )
    return list(
        zip(*(each if isinstance(each, list) else [each] * max(lengths, default=1) for each in given), strict=True)
    )


def _warned_of(results: list[FitResult]) -> list[FitResult]:
    if results and (unused := results[0].unused_columns):
        reasons = "; ".join(f"{name!r} {reason}" for name, reason in unused.items())
        advice = "Drop such a column, or make it a number or a category"
        warnings.warn(f"Left out {counted(len(unused), 'column')}: {reasons}. {advice}.", stacklevel=3)
    distinct, said = {(result.l1, result.l2): result for result in results}, set()
    for result in distinct.values():
        if result.status != Status.CONVERGED and not (result._by_label and result.message in said):
            said.add(result.message)
            penalty = f" for {f'l1 = {result.l1:g}, ' * bool(result.l1)}l2 = {result.l2:g}" * (len(distinct) > 1)
            warnings.warn(
                f"The fit{penalty} ended as {result.status!r}. {result.message}", ConvergenceWarning, stacklevel=3
            )
    return results


def _fit_each(X: Matrix, y: Matrix, penalties: list[tuple[Any, Any]], options: _Options) -> list[FitResult]:
    """`penalties` are pairs of l1 and l2."""
    device = resolve_device(options.device, X)
    ranks = Collectives(options.group, device)
    inputs = encode_inputs(X, y, options.offset, ranks, sample_weight=options.sample_weight, folds=options.folds)
    blocks: RowBlocks
    response: Response
    matrix: LabelMatrix | None

    def prepare() -> dict[str, Any]:
        nonlocal blocks, response, matrix
        blocks = RowBlocks(inputs.X, device)
        matrix = LabelMatrix(inputs.y, blocks.rows) if has_many_labels(inputs.y) else None
        labels = inputs.y if matrix is None else torch.zeros(blocks.rows, dtype=torch.bool, device="cpu")
        response = Response(labels, options.sample_weight, blocks, inputs.offset)
        settings = _settings(options, blocks.is_rounded)
        if settings.firth and blocks.columns > MAX_FIRTH_COLUMNS:
            raise ValueError(
                f'firth takes at most {MAX_FIRTH_COLUMNS} columns, but X has {blocks.columns:,}; use l2="cv"'
            )
        return {
            "number of columns": blocks.columns,
            "number of labels": matrix and matrix.count,
            "dtype of X": blocks.dtype,
            "sparseness of X": blocks.is_sparse,
            "kind of device": device.type,
            "use of an offset": response.has_offset,
            "bias": bool(options.bias),
            "standardize": bool(options.standardize),
            "number of folds": options.folds if isinstance(options.folds, Integral) else None,
            "pair of l1 and l2": [_checked_pair(*pair, settings) for pair in penalties],
            "settings": settings,
        }

    # Overflow in a trial step is an outcome that the solver reads, not a fault to warn of.
    with (
        torch.no_grad(),
        np.errstate(all="ignore"),
        one_thread_if_forked(),
        _progress_bar(options.progress and ranks.rank == 0) as (report, announce),
    ):
        agreed = _agreed(ranks.all_gather(prepare))
        data = centred(blocks, response, ranks, agreed["bias"], is_one_label=matrix is None)
        if agreed["settings"].firth and not response.has_whole_weights(ranks):
            raise ValueError("firth needs a sample_weight of whole numbers, since its penalty depends on their scale")
        problem = Problem(data, matrix, agreed["settings"], agreed["standardize"], report, announce)
        pairs, validation = agreed["pair of l1 and l2"], None
        if pairs and "cv" in pairs[0]:
            validation = cross_validate(problem, options.folds, *pairs[0])
            pairs = [tuple(validation.best if each == "cv" else each for each in pairs[0])]
        results = _solve(problem, pairs, inputs)
        for result in results.values():
            result.validation = validation
    return [results[pair] for pair in pairs]


def _solve(problem: Problem, pairs: list[Any], inputs: Inputs) -> dict[Any, FitResult]:
    """A group of labels at a time, from the largest penalty down."""
    if (0, 0) in pairs or problem.standardize:
        refuse_tiny_columns(problem.data)
    shared = Shared(problem.data, problem.label_count, problem.standardize)
    found: dict[Any, list[FitResult]] = {pair: [] for pair in sorted(pairs, reverse=True)}
    for labels in problem.groups():
        paths = Paths(shared, labels, problem.settings, problem.report)
        is_one_lasso = len(found) == problem.label_count == 1 and pairs[0][0]
        strongest = paths.each[0].strongest_l1(shared.penalty(*pairs[0])) if is_one_lasso else 0.0
        for number, (pair, results) in enumerate(found.items(), 1):
            problem.announce(f"Penalty {number} of {len(found)}" if len(found) > 1 else "Minimising J")
            forget = number == len(found) or not keeps_matrices(problem.data, len(labels))
            for path, outcome in zip(paths.each, paths.solve(pair[0], pair[1], forget), strict=True):
                results.append(conclude(outcome, inputs, path.baselines))
                results[-1]._strongest_l1 = strongest
                if problem.label_matrix is not None:
                    problem.announce(f"Label {len(results)} of {problem.label_count}")
    return {pair: results[0] if problem.label_matrix is None else combine(results) for pair, results in found.items()}


def _checked_pair(l1: Any, l2: Any, settings: Settings) -> tuple[Any, Any]:
    pair = _penalty("l1", l1), _penalty("l2", l2)
    if pair == ("cv", "cv"):
        raise ValueError('l1 and l2 cannot both be "cv"; give one of them a number')
    other = 'solver="gd"' if settings.lr is None else "lr"
    if pair[0] and settings.solver == "gd":
        raise ValueError(f"l1 cannot be used with {other}, since gradient descent gives no exact zeros; leave that out")
    if settings.firth and (any(pair) or settings.solver == "gd"):
        raise ValueError(f"firth cannot be used with {'l1' if pair[0] else 'l2' if pair[1] else other}; leave one out")
    if "cv" in pair and settings.lr is not None:
        raise ValueError('l2="cv" cannot be used with lr, since no one rate suits every penalty; leave lr out')
    return pair


def _penalty(name: str, value: Any) -> float | str:
    if isinstance(value, str) and value.isalpha():
        if value != "cv":
            raise ValueError(f'{name} must be a number or "cv", but is {value!r}')
        return value
    return _number(name, value)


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
    return Settings(
        solver, lr, MAX_ITER[solver] if max_iter is None else int(max_iter), _number("tol", tol), bool(options.firth)
    )


def _agreed(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    for rank, given in enumerate(ranks):
        for name, value in given.items():
            if value != ranks[0][name]:
                raise ValueError(f"the {name} is {value} on rank {rank}, but {ranks[0][name]} on rank 0")
    return ranks[0]


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[tuple[Callable[[float], object], Callable[[str], object]]]:
    """Gives what to tell of each step's cost, and of each stage."""
    if not shown:
        yield lambda cost: None, lambda stage: None
        return
    from tqdm import tqdm

    with tqdm(desc="Minimising J", unit=" steps") as bar:
        yield (
            lambda cost: (bar.set_postfix_str(f"J = {cost:.9f}", refresh=False), bar.update()),
            lambda stage: (bar.set_description(stage, refresh=False), bar.update(0)),
        )

"""`fit` and `fit_path`: from the user's arrays to results."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from .._arrays import Matrix, Vector
from .._forks import one_thread_if_forked
from .._text import counted
from .conclusion import combine, conclude
from .cross_validation import cross_validate
from .data.blocks import RowBlocks
from .data.centring import centred, naming_columns, refuse_tiny_columns
from .data.collectives import Collectives
from .data.devices import CPU, is_out_of_memory, resolve_device
from .data.inputs import Inputs, encode_inputs
from .data.label_matrix import LabelMatrix, has_many_labels
from .data.response import Response
from .firth import MAX_FIRTH_COLUMNS
from .options import Options, agreed_by_all, checked_pair, checked_settings, paired
from .path import Paths, Shared, keeps_matrices
from .problem import Problem
from .result import ConvergenceWarning, FitResult
from .solver import Status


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
        device: where to compute; by default, where X is. "auto" takes a GPU for 2^27 entries or more, and the CPU if
            that GPU is unsupported or runs out of memory. The unit comes back beside X.
        progress: show a progress bar on stderr.
        group: a torch.distributed process group. Each rank passes its own rows, and all get the same result.

    Returns:
        The fitted unit, with the cost, the status and a message.

    >>> fit([[1], [2], [3], [4], [5], [6]], [0, 0, 1, 0, 1, 1], l1=0.1).status
    'converged'
    """
    options = Options(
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

    Args:
        X, y: as for `fit`.
        l2s, l1s: each a sequence, or one number for the whole path. Two sequences are taken in pairs.
        standardize, offset, sample_weight, bias, solver, max_iter, tol, device, progress, group: as for `fit`.

    Returns:
        A result for each penalty.

    >>> [result.l1 for result in fit_path([[1], [2], [3], [4]], [0, 1, 0, 1], 0.01, l1s=[0.3, 0.1])]
    [0.3, 0.1]
    """
    options = Options(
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
    return _warned_of(_fit_each(X, y, paired(l1s, l2s), options))


def fit_quietly(X: Matrix, y: Matrix, *, l1: Any = 0.0, l2: Any = 0.0, **options: Any) -> FitResult:
    """`fit`, for callers that report the status in their own way."""
    return _fit_each(X, y, [(l1, l2)], Options(**options))[0]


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


def _fit_each(X: Matrix, y: Matrix, penalties: list[tuple[Any, Any]], options: Options) -> list[FitResult]:
    """`penalties` are pairs of l1 and l2."""
    device = resolve_device(options.device, X, is_shard=options.group is not None)
    try:
        return _fit_on(device, X, y, penalties, options)
    except RuntimeError as error:
        # One rank cannot start again without the others.
        if not (options.device == "auto" and device != CPU and options.group is None and is_out_of_memory(error)):
            raise
    if not isinstance(X, torch.Tensor):
        return _fit_on(CPU, X, y, penalties, options)
    results = _fit_on(CPU, X.detach().cpu(), y, penalties, options)  # even gathering rows on a full card would fail
    for result in results:
        result.unit.to(X.device)
    return results


def _fit_on(
    device: torch.device, X: Matrix, y: Matrix, penalties: list[tuple[Any, Any]], options: Options
) -> list[FitResult]:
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
        settings = checked_settings(options, blocks.is_rounded)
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
            "pair of l1 and l2": [checked_pair(*pair, settings) for pair in penalties],
            "settings": settings,
        }

    # Overflow in a trial step is an outcome that the solver reads, not a fault to warn of.
    with (
        torch.no_grad(),
        np.errstate(all="ignore"),
        one_thread_if_forked(),
        naming_columns(inputs.column_names),
        _progress_bar(options.progress and ranks.rank == 0) as (report, announce),
    ):
        agreed = agreed_by_all(ranks.all_gather(prepare))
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
    blocks.leave_card()  # results keep the data for `inference`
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

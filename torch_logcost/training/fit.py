"""`fit` and `fit_path`: from the user's arrays to results."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch

from .conditioner import Conditioner
from .examples import Examples, is_narrow, resolve_device
from .objective import Objective, penalised
from .result import ConvergenceWarning, FitResult, conclude
from .solver import Run, Settings, Status
from .team import Team

MAX_ITER = {"auto": 2000, "gd": 10000}
FLOAT32_TOL, FLOAT64_TOL = 1e-10, 1e-16


def fit(
    X: Any,
    y: Any,
    *,
    l2: float = 0.0,
    sample_weight: Any = None,
    bias: bool = True,
    solver: str = "auto",
    lr: float | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    group: Any = None,
) -> FitResult:
    """Minimises J(w, b) + (l2 / 2)·|w|², or warns and says why it could not.

    Args:
        X: (m, n): a tensor, a NumPy array (memory-mapped too), or a torch or SciPy sparse matrix.
        y: (m,): 0/1, bool, −1/+1 or fractions.
        l2: the penalty, in the user's units; scikit-learn's C is 1 / (l2·m). The bias is never penalised.
        sample_weight: (m,), not negative. Whole numbers equal repeated rows.
        solver: "auto" is preconditioned L-BFGS; "gd" is gradient descent on whitened features.
        lr: the textbook fixed-step descent from zero on the raw features. It implies "gd".
        max_iter: the most steps; by default 2,000, or 10,000 for gradient descent.
        tol: stop when J is within about tol·J of its minimum; by default 1e-16, or 1e-10 for float32 or half X.
        device: where to compute; by default, where X is. The unit comes back beside X.
        progress: show a progress bar on stderr.
        group: a torch.distributed process group. Each rank passes its own rows, and all get the same result.
    """
    return _fit_each(X, y, [l2], sample_weight, bias, solver, lr, max_iter, tol, device, progress, group)[0]


def fit_path(
    X: Any,
    y: Any,
    l2s: Iterable[float],
    *,
    sample_weight: Any = None,
    bias: bool = True,
    solver: str = "auto",
    max_iter: int | None = None,
    tol: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    group: Any = None,
) -> list[FitResult]:
    """`fit` for each penalty, in the order of `l2s`. The fits share checks, Hessians and starting points."""
    return _fit_each(X, y, list(l2s), sample_weight, bias, solver, None, max_iter, tol, device, progress, group)


def _fit_each(
    X: Any, y: Any, l2s: list[float], sample_weight: Any, bias: bool, solver: str, lr: float | None,
    max_iter: int | None, tol: float | None, device: torch.device | str | None, progress: bool, group: Any,
) -> list[FitResult]:  # fmt: skip
    device = resolve_device(device, X)
    team = Team(group, device)
    examples: Examples

    def prepare() -> dict[str, Any]:
        nonlocal examples
        examples = Examples(X, y, sample_weight, device)
        return {
            "number of columns": examples.columns,
            "dtype of X": examples.dtype,
            "sparseness of X": examples.is_sparse,
            "kind of device": device.type,
            "bias": bool(bias),
            "l2": [_number("l2", l2) for l2 in l2s],
            "settings": _settings(solver, lr, max_iter, tol, examples.dtype),
        }

    # Overflow in a trial step is an outcome that the solver reads, not a fault to warn of.
    with torch.no_grad(), np.errstate(all="ignore"), _progress_bar(progress and team.rank == 0) as report:
        agreed = _agreed(team.gather(prepare))
        runs = _solve(Objective(examples, team, agreed["bias"]), agreed["settings"], agreed["l2"], report)
        results = {run.l2: conclude(run, list(X.columns) if hasattr(X, "columns") else None) for run in runs}
    for result in results.values():
        if result.status != Status.CONVERGED:
            penalty = f" for l2 = {result.l2:g}" * (len(results) > 1)
            warnings.warn(
                f"The fit{penalty} ended as {result.status!r}. {result.message}", ConvergenceWarning, stacklevel=3
            )
    return [results[l2] for l2 in agreed["l2"]]


def _solve(
    objective: Objective, settings: Settings, l2s: list[float], report: Callable[[float], object]
) -> Iterator[Run]:
    """From the largest penalty down, each run starting where the last one ended."""
    theta, share = np.zeros(objective.columns + 1), min(objective.census.positive_share, 1 - 2.0**-53)
    if objective.bias and settings.lr is None:
        theta[-1] = math.log(share / (1 - share))
    conditioner, point, previous = Conditioner(objective), objective.evaluate(theta, 0.0), 0.0
    for l2 in sorted(set(l2s), reverse=True):
        run = Run(conditioner, settings, l2, penalised(point, l2 - previous))
        run.minimise(report)
        yield run
        point, previous = run.point, l2


def _number(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def _settings(solver: str, lr: float | None, max_iter: int | None, tol: float | None, dtype: torch.dtype) -> Settings:
    if solver not in MAX_ITER:
        raise ValueError(f"solver must be 'auto' or 'gd', but is {solver!r}")
    if lr is not None:
        solver, lr = "gd", float(lr)
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be finite and above 0, but is {lr}")
    if max_iter is not None and not (isinstance(max_iter, Integral) and max_iter >= 0):
        raise ValueError(f"max_iter must be a whole number, 0 or more, but is {max_iter!r}")
    if tol is None:
        tol = FLOAT32_TOL if is_narrow(dtype) else FLOAT64_TOL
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

"""What a fit gives back, in the user's units and words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..modules import LogisticUnit
from .examples import is_narrow
from .flat import shortest_equivalent
from .inference import Inference, Optimum, infer
from .objective import Objective, dot
from .solver import Run, Status

NAMES_SHOWN = 12
FLOAT32_LOGIT_ERROR = 3e-5  # costs about 1e-10 in J


class ConvergenceWarning(UserWarning):
    """A fit ended with a status other than "converged"."""


@dataclass(repr=False, eq=False)
class FitResult:
    """`cost` includes the penalty. `history` holds it at the start and after each of the `iterations` steps."""

    unit: LogisticUnit
    cost: float
    status: Status
    iterations: int
    history: list[float]
    l2: float
    separating_columns: list[int]
    dependent_columns: list[int]
    constant_columns: list[int]
    _reason: str
    _estimates: np.ndarray
    _optimum: Optimum | str  # or why there are no standard errors
    column_names: Sequence[str] | None = field(default=None)

    @property
    def message(self) -> str:
        """Why the fit stopped, what to try, and which columns need attention."""
        sentences = [self._reason.format(columns=self._name(self.separating_columns))]
        if self.dependent_columns:
            sentences.append(f"Linearly dependent, so sharing their effect: {self._name(self.dependent_columns)}.")
        if self.constant_columns:
            sentences.append(f"Constant, so of no effect: {self._name(self.constant_columns)}.")
        return " ".join(sentences)

    def _name(self, columns: list[int]) -> str:
        names = [str(j if self.column_names is None else self.column_names[j]) for j in columns[:NAMES_SHOWN]]
        more = f" and {len(columns) - NAMES_SHOWN:,} more" if len(columns) > NAMES_SHOWN else ""
        return f"column{'s' * (len(columns) > 1)} {', '.join(names)}{more}"

    def inference(self, level: float = 0.95) -> Inference:
        """Standard errors, z and p values and `level` intervals. Sample weights count as repeated rows.

        It reads X again; after a distributed fit, every rank must call it. Raises ValueError where
        none is valid: with a penalty, short of the optimum, or under complete separation.
        """
        if isinstance(self._optimum, str):
            raise ValueError(f"there are no valid standard errors: {self._optimum}")
        return infer(self._optimum, self._estimates, level)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimum": "a copied or pickled result does not keep the data"}

    def __repr__(self) -> str:
        weights = ", ".join(f"{value:.6g}" for value in self._estimates[:-1][:NAMES_SHOWN])
        weights += ", ..." * (self.unit.in_features > NAMES_SHOWN)
        bias = "" if self.unit.bias is None else f", b = {self._estimates[-1]:.6g}"
        return (
            f"{self.status} after {self.iterations} steps, J = {self.cost:.9g}\nw = [{weights}]{bias}\n{self.message}"
        )


def conclude(run: Run, column_names: Sequence[str] | None) -> FitResult:
    objective, n = run.objective, run.objective.columns
    theta, dependence = run.point.theta + run.last_step, run.conditioner.dependence
    constant, dependent = np.flatnonzero(objective.constant), np.empty(0, int)
    if dependence is not None:
        dependent = dependence.involved
        theta = shortest_equivalent(objective, theta, dependence) if run.settings.lr is None else theta
    estimates = np.append(theta[:-1], theta[-1] - dot(objective.shift, theta[:-1]))
    undetermined = np.concatenate([constant, run.unbounded, dependent])
    optimum: Optimum | str = Optimum(objective, run.point, run.conditioner.free, undetermined)
    if run.l2:
        optimum = "a penalty biases the coefficients"
    elif run.fully_separated or run.status not in (Status.CONVERGED, Status.SEPARATED):
        optimum = f"the fit ended as {run.status}"
    separating, dependent = (columns[columns < n].tolist() for columns in (run.unbounded, dependent))
    return FitResult(
        _unit(objective, estimates),
        run.point.cost,
        run.status,
        len(run.history) - 1,
        run.history,
        run.l2,
        separating,
        dependent,
        constant.tolist(),
        _reason(run),
        estimates,
        optimum,
        column_names,
    )


def _unit(objective: Objective, estimates: np.ndarray) -> LogisticUnit:
    """A unit beside X. It is float32 for float32 or half X, unless that would spoil the logits."""
    examples, sizes = objective.examples, np.abs(objective.shift) + np.sqrt(objective.mean_square)
    rounding = 2.0**-24 * np.sqrt(np.square(estimates[:-1] * sizes).sum())
    single = (is_narrow(examples.dtype) and rounding < FLOAT32_LOGIT_ERROR) or examples.home.type not in ("cpu", "cuda")
    with torch.inference_mode(False):
        values = torch.tensor(estimates, dtype=torch.float32 if single else torch.float64, device=examples.home)
        return LogisticUnit.from_parameters(values[:-1].clone(), values[-1].clone() if objective.bias else None)


def _reason(run: Run) -> str:
    settings = run.settings
    match run.status:
        case Status.CONVERGED:
            return "J is at its minimum."
        case Status.SEPARATED:
            extent, rest = (
                ("The classes are completely separated", "no coefficient has a finite best value")
                if run.fully_separated
                else ("Some rows are perfectly predicted", "those coefficients have no finite best value")
            )
            return f"{extent} by {{columns}}, so {rest}. Set l2 above 0, or drop columns that give the label away."
        case Status.DIVERGED:
            return (
                f"J rose instead of falling: the learning rate lr = {settings.lr:g} is too large. "
                "This is the lowest point seen. Lower lr, or leave it out."
            )
        case Status.MAX_ITER:
            advice = "leave lr out" if settings.lr else "use solver auto" if settings.solver == "gd" else "raise l2"
            return f"J was still falling after max_iter = {settings.max_iter} steps. Raise max_iter, or {advice}."
        case Status.STALLED:
            return (
                f"No step lowers J, which may be {run.gap:.1g} above its minimum. "
                "Drop nearly dependent columns, or raise l2 or tol."
            )

"""What a fit gives back, in the user's units and words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import Vector
from .._forks import one_thread_if_forked
from ..modules import LogisticUnit
from .data.layout import Layout
from .diagnostics.covariance import Optimum, standard_errors
from .diagnostics.profile import profile
from .inference import Inference, wald
from .messages import NAMES_SHOWN, listed
from .solver import Status


class ConvergenceWarning(UserWarning):
    """A fit ended with a status other than "converged".

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
    ...     fit([[1], [2]], [0, 1]).status
    'separated'
    """


class Validation(NamedTuple):
    """The cross-validation curve, from the strongest penalty down."""

    name: str  # "l1" or "l2"
    penalties: np.ndarray
    costs: np.ndarray  # J on the held-out rows
    std_errors: np.ndarray  # of those, from their spread over the folds

    @property
    def best(self) -> float:
        return float(self.penalties[self.costs.argmin()])


@dataclass(repr=False, eq=False)
class FitResult:
    """What `fit` gives. With k labels the costs are means over them, `status` is the worst, and the rest covers all.

    Attributes:
        unit: the fitted `LogisticUnit`.
        cost: J plus the penalty.
        history, iterations: the cost at the start and after each step; the count of steps.
        status, message: why the fit stopped, and what to try.
        l1, l2: the penalties, as given or chosen.
        validation: after "cv", the `penalties` tried, their held-out `costs` and `std_errors`, and the `best`.
        log_likelihood, deviance, null_deviance, aic: as R's glm gives them.
        separating_columns, dependent_columns, constant_columns: by number.
        column_names: for the message and the table.
        unused_columns: a frame's columns that were left out, and why.
        by_label, statuses: each label's own result and status.

    >>> result = fit([[1], [2], [3], [4], [5], [6]], [0, 0, 1, 0, 1, 1])
    >>> round(result.cost, 4), result.unit.predict([[6]])
    (0.413, tensor([1.], dtype=torch.float64))
    """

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
    column_names: Sequence[str] | None = None
    # Older pickles lack what follows, and so take these defaults.
    _unused: dict[str, str] | None = None
    _infinite: np.ndarray | None = None  # ±1 for the estimates that run away
    _was_sparse: bool = False
    l1: float = 0.0
    validation: Validation | None = None
    _strongest_l1: float = 0.0  # the least that keeps every weight at 0, for a lasso on its own
    _by_label: "list[FitResult] | None" = None
    log_likelihood: float = math.nan
    deviance: float = math.nan
    null_deviance: float = math.nan
    aic: float = math.nan
    _infimum: float = 0.0  # of the cost, if the fit got to its end
    _leaks: tuple[int, ...] = ()  # the separating columns that give the label away

    @property
    def by_label(self) -> "list[FitResult]":
        """Each label's own result."""
        return self._by_label or [self]

    @property
    def statuses(self) -> list[Status]:
        return [result.status for result in self.by_label]

    @property
    def unused_columns(self) -> dict[str, str]:
        """A frame's columns that were left out, and why."""
        return self._unused or {}

    @property
    def message(self) -> str:
        """Why the fit stopped, what to try, and which columns need attention."""
        leaks, columns = set(self._leaks), self.separating_columns
        groups = {"columns": columns, "leaks": sorted(leaks), "rare": [each for each in columns if each not in leaks]}
        sentences = [self._reason.format(**{key: self._name(group) for key, group in groups.items()})]
        if self.dependent_columns:
            sentences.append(f"Linearly dependent, so sharing their effect: {self._name(self.dependent_columns)}.")
        if self.constant_columns:
            sentences.append(f"Constant, so of no effect: {self._name(self.constant_columns)}.")
        return " ".join(sentences)

    def _name(self, columns: list[int]) -> str:
        names = [str(j if self.column_names is None else self.column_names[j]) for j in columns[:NAMES_SHOWN]]
        return listed("column", names, len(columns))

    def inference(
        self, level: float = 0.95, *, robust: bool | None = None, clusters: Vector | None = None
    ) -> Inference:
        """Standard errors, z and p values and intervals. It reads X again; every rank of a group must call it.

        Args:
            level: of the intervals.
            robust: whether to give sandwich errors, with each row as one draw. By default they are given if the
                weights are not all whole numbers; whole ones count as repeated rows.
            clusters: each row's cluster, for errors that allow for dependence within one.

        Returns:
            An `Inference`, which prints as a table.

        Raises:
            ValueError: where none is valid: with a penalty, short of the optimum, or under complete separation.
        """
        if isinstance(self._optimum, str):
            raise ValueError(f"there are no valid standard errors: {self._optimum}")
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, but is {level!r}")
        with torch.no_grad(), np.errstate(all="ignore"), one_thread_if_forked():
            errors, kind = standard_errors(self._optimum, robust, clusters)
            return self._table(
                errors, level, kind, profile(self._optimum, errors, level) if self._optimum.is_firth else ()
            )

    def _table(
        self, errors: np.ndarray | None = None, level: float = 0.95, kind: str = "", profiled: Sequence[np.ndarray] = ()
    ) -> Inference:
        layout, estimates = Layout(self.unit.in_features, self.unit.bias is not None), self._estimates
        if self._infinite is not None:
            estimates = np.where(self._infinite, np.copysign(np.inf, self._infinite), estimates)
        names = (
            [f"column {j}" for j in range(layout.columns)]
            if self.column_names is None
            else list(map(str, self.column_names))
        )
        errors = np.full(layout.size, np.nan) if errors is None else errors
        estimates, errors, *ends = map(layout.bias_first, (estimates, errors, *profiled))
        return wald(["(intercept)"] * layout.has_bias + names, estimates, errors, level, kind, ends)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_optimum": "a copied or pickled result does not keep the data"}

    def __repr__(self) -> str:
        if self._by_label:
            return f"{self.status} for {len(self._by_label):,} labels, mean J = {self.cost:.9g}\n{self.message}"
        weights = ", ".join(f"{value:.6g}" for value in self._estimates[:-1][:NAMES_SHOWN])
        weights += ", ..." * (self.unit.in_features > NAMES_SHOWN)
        bias = "" if self.unit.bias is None else f", b = {self._estimates[-1]:.6g}"
        return (
            f"{self.status} after {self.iterations} steps, J = {self.cost:.9g}\nw = [{weights}]{bias}\n{self.message}"
        )

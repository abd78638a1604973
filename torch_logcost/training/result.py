"""What a fit gives back, in the user's units and words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import Vector
from .._forks import one_thread_if_forked
from ..modules import LogisticUnit
from .data.dataset import Dataset
from .data.inputs import Inputs
from .data.layout import Layout, dot
from .diagnostics.covariance import Optimum, standard_errors
from .diagnostics.leaks import leaking_columns
from .diagnostics.profile import profile
from .diagnostics.rank import shortest_equivalent, support
from .diagnostics.separation import enough_to_split
from .inference import Inference, wald
from .likelihood import Baselines, Likelihood
from .set_aside import Outcome
from .solver import Status

NAMES_SHOWN = 12
BEST_TO_WORST = [Status.CONVERGED, Status.SEPARATED, Status.MAX_ITER, Status.STALLED, Status.DIVERGED]
REMEDY = "use Firth's estimate (firth) or a cross-validated penalty (l2 = cv)"
MOST_LEAKS, ROWS_PER_LEAK = 3, 10  # complete separation by more columns, or of fewer rows, may be chance
ONE_CLASS = "The label has only one class, so its bias has no finite best value."
FLOAT32_LOGIT_ERROR = 3e-5  # costs about 1e-10 in J


class ConvergenceWarning(UserWarning):
    """A fit ended with a status other than "converged"."""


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
    """`cost` includes the penalty. `history` holds it at the start and after each of the `iterations` steps.

    With k labels the costs are means over the labels, `status` is the worst, and the rest of the report covers all.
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
        return _listed("column", names, len(columns))

    def inference(
        self, level: float = 0.95, *, robust: bool | None = None, clusters: Vector | None = None
    ) -> Inference:
        """Standard errors, z and p values and intervals. It reads X again; every rank of a group must call it.

        Args:
            level: of the intervals.
            robust: whether to give sandwich errors, with each row as one draw. By default they are given if the
                weights are not all whole numbers; whole ones count as repeated rows.
            clusters: each row's cluster, for errors that allow for dependence within one.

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


def conclude(outcome: Outcome, inputs: Inputs, baselines: Baselines) -> FitResult:
    (data, penalty), null, theta = outcome.objective, outcome.null_space, outcome.point.theta
    constant, dependent = np.flatnonzero(~data.is_variable), np.empty(0, int)
    if null is not None:
        dependent = null.involved(data)
        theta = shortest_equivalent(data, theta, null) if outcome.settings.lr is None else theta
    estimates, separating = data.design.to_user(theta), _separating(outcome, dependent)
    is_partial = bool(outcome.separations) and outcome.ending != Status.SEPARATED
    optimum: Optimum | str = f"the fit{' of the other rows' * is_partial} ended as {outcome.ending}"
    if penalty.biases_estimates:
        optimum = "a penalty biases the coefficients"
    elif outcome.ending == Status.CONVERGED and outcome.last is not None:
        last, undetermined = outcome.last, np.concatenate([constant, separating, dependent])
        optimum = Optimum(
            last.objective, last.state.point, last.curvature.free, undetermined, data.response, outcome.is_firth
        )
    unit, schema, infinite = _unit(data, estimates), inputs.schema, np.zeros_like(estimates)
    infinite[_running_away(outcome, separating)] = 1
    columns = np.array(data.layout.columns_among(separating), int)
    leaks = _leaks(outcome, columns)
    plain_cost = (
        outcome.last.state.point.cost
        if outcome.is_firth and outcome.last
        else outcome.point.cost - penalty.value(outcome.point.theta)
    )
    parameters = (
        math.nan if penalty.biases_estimates else data.layout.size - len(constant) - (len(null.pivots) if null else 0)
    )
    return FitResult(
        unit=unit if schema is None else unit.with_schema(schema),
        cost=outcome.point.cost,
        status=outcome.status,
        iterations=len(outcome.history) - 1,
        history=outcome.history,
        l2=penalty.l2,
        separating_columns=data.layout.columns_among(separating),
        dependent_columns=data.layout.columns_among(dependent),
        constant_columns=data.layout.columns_among(constant),
        _reason=_reason(outcome, len(leaks), len(columns) - len(leaks)),
        _estimates=estimates,
        _optimum=optimum,
        column_names=schema.feature_names if schema and schema.positions is None else None,
        _unused=inputs.unused,
        _infinite=infinite * np.sign(estimates) if len(separating) else None,
        _was_sparse=data.X.is_sparse,
        l1=penalty.l1,
        _leaks=tuple(leaks.tolist()),
        **baselines.likelihood(plain_cost * data.response.weight_sum, parameters)._asdict(),
    )


def combine(results: list[FitResult]) -> FitResult:
    """One result for many labels."""
    first, steps = results[0], max(result.iterations for result in results)
    with torch.inference_mode(False):
        parameters = zip(*(result.unit.parameters() for result in results), strict=True)
        unit = LogisticUnit.from_parameters(*(torch.stack(each).detach() for each in parameters))
    histories = [result.history + result.history[-1:] * (steps - result.iterations) for result in results]
    totals: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in Likelihood._fields}
    return replace(
        first,
        unit=unit if first.unit.schema is None else unit.with_schema(first.unit.schema),
        cost=float(np.mean([result.cost for result in results])),
        status=max((result.status for result in results), key=BEST_TO_WORST.index),
        iterations=steps,
        history=np.mean(histories, 0).tolist(),
        separating_columns=sorted({column for result in results for column in result.separating_columns}),
        dependent_columns=sorted({column for result in results for column in result.dependent_columns}),
        _reason=_reasons(results),
        _estimates=np.array([result._estimates for result in results]),
        _optimum="each label has its own, from result.by_label[j].inference()",
        _infinite=None,
        _by_label=results,
        **totals,
    )


def _reasons(results: list[FitResult]) -> str:
    failed: dict[str, list[int]] = {}
    for label, result in enumerate(results):
        if result.status != Status.CONVERGED:
            failed.setdefault("only one class" if result._reason == ONE_CLASS else result.status, []).append(label)
    if not failed:
        return "Each label's J is at its minimum."
    groups = "; ".join(
        f"{_listed('label', list(map(str, labels[:NAMES_SHOWN])), len(labels))} ({what})"
        for what, labels in failed.items()
    )
    return f"Not at a minimum: {groups}. Any others are. result.by_label[j].message says more."


def _listed(noun: str, names: list[str], count: int) -> str:
    return f"{noun}{'s' * (count > 1)} {', '.join(names)}{f' and {count - len(names):,} more' * (count > len(names))}"


def _leaks(outcome: Outcome, columns: np.ndarray) -> np.ndarray:
    data = outcome.objective.data
    if not len(columns):
        return columns
    if outcome.ending == Status.SEPARATED:
        return (
            columns if len(columns) <= MOST_LEAKS and data.rows >= ROWS_PER_LEAK * (len(columns) + 1) else columns[:0]
        )
    return leaking_columns(data, outcome.separations, columns)


def _separating(outcome: Outcome, dependent: np.ndarray) -> np.ndarray:
    """The parameters that the separating directions change, and those that only separated rows held."""
    data, rest = outcome.objective.data, outcome.last
    if not outcome.separations or rest is None:
        return np.empty(0, int)
    if outcome.ending == Status.SEPARATED:
        return enough_to_split(data, outcome.point.theta)
    loose = np.flatnonzero(data.is_variable & ~rest.objective.data.is_variable)
    if rest.null_space is not None:
        loose = np.union1d(loose, np.setdiff1d(rest.null_space.involved(rest.objective.data), dependent))
    return np.union1d(loose, support(data, np.array([found.direction for found in outcome.separations])))


def _running_away(outcome: Outcome, separating: np.ndarray) -> np.ndarray:
    """Those of the separating parameters that the result has followed outwards. The others are merely undetermined."""
    if not outcome.separations or outcome.ending == Status.SEPARATED:
        return separating
    return support(outcome.objective.data, np.array([found.direction for found in outcome.separations]))


def _unit(data: Dataset, estimates: np.ndarray) -> LogisticUnit:
    """A unit beside X. It is float32 for float32 or half X, unless that would spoil the logits."""
    layout, home = data.layout, data.X.home
    is_single = home.type not in ("cpu", "cuda")
    if data.X.is_rounded:
        terms = layout.weights(estimates) * data.raw_size
        is_single |= 2.0**-24 * math.sqrt(dot(terms, terms)) < FLOAT32_LOGIT_ERROR
    with torch.inference_mode(False):
        weight, bias = (
            torch.tensor(part(estimates), dtype=torch.float32 if is_single else torch.float64, device=home)
            for part in (layout.weights, layout.bias)
        )
        return LogisticUnit.from_parameters(weight, bias if layout.has_bias else None)


def _reason(outcome: Outcome, leaks: int, others: int) -> str:
    if not outcome.separations:
        return _ending(outcome)
    if outcome.ending == Status.SEPARATED:
        reason = "The classes are completely separated by {columns}, so no coefficient has a finite best value."
        chance = f" There are too few rows for these columns: {REMEDY}."
    else:
        reason = "Some rows are perfectly predicted by {columns}, so those coefficients have no finite best value."
        chance = f" A rare level with one class, such as one with no events, is behind {{rare}}: merge it, or {REMEDY}."
    if leaks:
        reason += " The label is given away by {leaks}: drop what is not known before the outcome"
        reason += "." if others else f"; otherwise {REMEDY}."
    reason += chance * bool(others)
    is_finished = outcome.ending in (Status.CONVERGED, Status.SEPARATED)
    return reason if is_finished else f"{reason} The other coefficients are not final. {_ending(outcome)}"


def _ending(outcome: Outcome) -> str:
    settings, gap = outcome.settings, outcome.gap
    match outcome.ending:
        case Status.SEPARATED:
            return ONE_CLASS
        case Status.DIVERGED:
            return (
                f"J rose instead of falling: the learning rate lr = {settings.lr:g} is too large. "
                "This is the lowest point seen. Lower lr, or leave it out."
            )
        case Status.MAX_ITER:
            advice = "leave lr out" if settings.lr else "use solver auto" if settings.solver == "gd" else "raise l2"
            return f"J was still falling after max_iter = {settings.max_iter} steps. Raise max_iter, or {advice}."
        case Status.STALLED:
            doubt = f"may be {gap:.1g} above its minimum" if gap < outcome.point.cost else "may be far from its minimum"
            return (
                f"No step lowers J, which {doubt}. "
                "Look for fill values, huge offsets and nearly dependent columns, or raise l2."
            )
    return "J with Firth's penalty is at its minimum." if outcome.is_firth else "J is at its minimum."

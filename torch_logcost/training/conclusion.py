"""From what the solver found to a result in the user's units."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._transfers import to_device
from ..modules import LogisticUnit
from .data.dataset import Dataset
from .data.inputs import Inputs
from .data.products import dot
from .diagnostics.covariance import Optimum
from .diagnostics.leaks import leaking_columns, observations
from .diagnostics.rank import shortest_equivalent, support
from .diagnostics.separation import enough_to_split
from .likelihood import Baselines, Likelihood
from .messages import reason_for, reason_for_labels
from .result import FitResult
from .set_aside import Outcome
from .solver import Status

BEST_TO_WORST = [Status.CONVERGED, Status.SEPARATED, Status.MAX_ITER, Status.STALLED, Status.DIVERGED]
MOST_LEAKS, ROWS_PER_LEAK = 3, 10  # complete separation by more columns, or of fewer rows, may be chance
FLOAT32_LOGIT_ERROR = 3e-5  # costs about 1e-10 in J


def conclude(outcome: Outcome, inputs: Inputs, baselines: Baselines) -> FitResult:
    (data, penalty), null, theta = outcome.objective, outcome.null_space, outcome.point.theta
    constant, dependent = np.flatnonzero(~data.is_variable), np.empty(0, int)
    if len(constant) and penalty.guarantees_minimum:  # a column too small to square is idle too, but not constant
        constant = constant[data.mean[constant] == 0]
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
            last.objective,
            last.state.point,
            last.curvature.free,
            undetermined,
            data.response,
            outcome.is_firth,
            inputs.index,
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
        _reason=reason_for(outcome, len(leaks), len(columns) - len(leaks)),
        _estimates=estimates,
        _optimum=optimum,
        column_names=inputs.column_names,
        _unused=inputs.unused,
        _infinite=infinite * np.sign(estimates) if len(separating) else None,
        _was_sparse=data.X.is_sparse,
        l1=penalty.l1,
        _infimum=0.0 if outcome.ending == Status.SEPARATED else outcome.point.cost,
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
        _reason=reason_for_labels([(result.status, result._reason) for result in results]),
        _estimates=np.array([result._estimates for result in results]),
        _optimum="each label has its own, from result.by_label[j].inference()",
        _infinite=None,
        _by_label=results,
        **totals,
    )


def _leaks(outcome: Outcome, columns: np.ndarray) -> np.ndarray:
    data = outcome.objective.data
    if not len(columns):
        return columns
    if outcome.ending == Status.SEPARATED:
        return (
            columns
            if len(columns) <= MOST_LEAKS and observations(data) >= ROWS_PER_LEAK * (len(columns) + 1)
            else columns[:0]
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
            to_device(
                torch.tensor(part(estimates), dtype=torch.float32 if is_single else torch.float64, device="cpu"), home
            )
            for part in (layout.weights, layout.bias)
        )
        return LogisticUnit.from_parameters(weight, bias if layout.has_bias else None)

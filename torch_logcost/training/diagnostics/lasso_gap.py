"""The lasso's duality gap, at the dual point that a proximal Newton step suggests. docs/mathematics.md derives it."""

import math
from typing import Any

import numpy as np

from ..curvature.preconditioners import EPSILON
from ..curvature.proximal import Proximal
from ..curvature.schedule import Curvature
from ..data.products import dot
from ..objective import Objective, Point
from .certificate import BACKWARD_ERROR, MAX_FLOOR, MAX_SWAMPING, MAX_T, Certificate
from .dual_point import RowShifts

REFINEMENTS = 5
SEEN = 1e-6  # rounding in a gradient that is this far under its threshold hides nothing
MAX_RATIO = 1e3  # by which a row may curve more in the model than it does now


def certify_lasso(objective: Objective, curvature: Curvature, point: Point, target: float) -> Certificate:
    """The model's rows move as in the smooth proof. Each round solves for what the one before left."""
    (data, penalty), theta, model = objective, point.theta, curvature.preconditioner
    rows: list[Any] = []
    for chunk in model.hessian.chunks():
        curvatures = data.curvatures(chunk, theta).mul_(chunk.shares)
        omega = chunk.weights.minimum(curvatures * (MAX_RATIO * model.looseness))
        rows.append((omega, (omega / curvatures).nan_to_num_(0)))
    shifts = RowShifts(model.hessian, rows)
    step, residual, best = np.zeros_like(theta), point.gradient, Certificate(math.inf)
    for _ in range(REFINEMENTS):
        correction = model.step(theta + step, residual, exactly=True)
        change, largest_t, divergence = shifts.add(correction)
        step, residual = step + correction, penalty.add_gradient(correction, change + residual)
        if not largest_t <= MAX_T:
            return Certificate(math.inf, step)
        length = math.sqrt(divergence / (1 - largest_t) + 2 * penalty.smooth_value(step))
        gap = _gap(objective, model, point, residual, length, 0.0)
        if gap > target:  # then the proof is for an X within rounding of ours
            floor = np.minimum(BACKWARD_ERROR * np.sqrt(data.mean_square), MAX_FLOOR * data.typical_size)
            gap = _gap(objective, model, point, residual, length, floor)
        best = min(best, Certificate(gap, step), key=lambda each: each.gap)
        if gap <= max(target, length**2):
            break
    return (
        best
        if best.gap == math.inf or not _may_hide_a_direction(objective, model, theta)
        else Certificate(math.inf, step)
    )


def _may_hide_a_direction(objective: Objective, model: Proximal, theta: np.ndarray) -> bool:
    """Whether huge entries in several columns may have rounded away what the other rows say of their difference."""
    data = objective.data
    if np.count_nonzero(data.layout.weights(EPSILON * np.sqrt(data.mean_square) > SEEN * model.thresholds)) < 2:
        return False
    if np.count_nonzero(is_large := EPSILON * np.sqrt(data.mean_square) > MAX_SWAMPING * data.typical_size) < 2:
        return False
    is_swamped = is_large & (EPSILON * objective.gradient_magnitudes(theta) > MAX_SWAMPING * data.typical_size)
    return bool(np.count_nonzero(is_swamped) > 1) and not data.ranks.from_first(model.resolves)


def _gap(
    objective: Objective, model: Proximal, point: Point, residual: np.ndarray, length: float, floor: np.ndarray | float
) -> float:
    """From the dual point's gradient, and its distance from the primal point's predictions."""
    layout, penalty, theta, thresholds = objective.data.layout, objective.penalty, point.theta, model.thresholds
    slack = np.maximum(np.abs(thresholds + np.sign(theta) * residual) - floor, 0) * model.is_free
    excess = np.maximum(np.abs(residual) - thresholds - floor, 0) * model.is_free
    first_order = dot(np.abs(theta), slack) + float(layout.bias(excess))
    # A gradient past its threshold is scaled back with the whole dual point, or paid for by the L2 term.
    scaling = float((layout.weights(excess) / layout.weights(thresholds)).max(initial=0)) * point.cost
    paying = (length + math.sqrt(2 * penalty.duality_gap(excess))) ** 2 / 2
    return first_order + min(length**2 / 2 + scaling, paying)

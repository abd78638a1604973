"""A proved bound on the cost's height above its minimum: a duality gap. docs/mathematics.md derives it.

The dual point moves each prediction ŷ to q = ŷ + t·ŷ(1 − ŷ), with t in proportion to what a Newton step does
to the row's logit. That cancels the gradient of all rows, and costs at most ŷ(1 − ŷ)·t² / (2·(1 − |t|)) a row.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._sparse import take_rows
from ..._transfers import to_device, to_host
from ...kernels import torch_ops
from ..curvature.conjugate_gradient import conjugate_gradient
from ..curvature.factor import Factor
from ..curvature.hessian import Hessian
from ..curvature.preconditioners import EPSILON, Factored
from ..curvature.sample import Chunk, Sample
from ..curvature.schedule import Curvature
from ..data.products import dot
from ..objective import Objective, Point
from .dual_point import RowShifts

MAX_T = 0.5  # q keeps half of its distance from 0 and 1, so that rounding cannot bring it inside
MAX_SHARE_LEFT_OUT = 0.5  # of the Hessian in any direction, by the rows that keep q = ŷ
# The factor is within a quarter of the Hessian, so what is not left out is at least a quarter of the factor.
NORM_RATIO = 2.0
SETTLED_MOVE = 1e-3  # of a logit; the curvatures, and so the standard errors, are then right to as much
NEGLIGIBLE_LEVERAGE = 1e-9
LEVERAGE_ROWS = 512
BACKWARD_ERROR = 64 * EPSILON  # a residual this small, relative to its terms, vanishes if X changes by rounding
# Beside a column's typical entry: the most that counts as rounding, and the most that rounding may be.
MAX_FLOOR, MAX_SWAMPING = 1e-12, 1e-8
LEAST_ITERATIONS, MAX_ITERATIONS = 20, 5000
REFINEMENTS = 8
BIAS_ROWS = 32
NEAR_MISS = 100.0  # a gap within this factor of the target calls for more steps, not for another way


class Certificate(NamedTuple):
    gap: float  # infinite where there is no proof
    step: np.ndarray | None = None  # the Newton step, if float64 can resolve it
    largest_move: float = 0.0  # that this step makes in a logit that matters to the Hessian


def certify(objective: Objective, curvature: Curvature, point: Point, target: float) -> Certificate:
    """It works no harder than a gap of `target` needs."""
    preconditioner = curvature.preconditioner
    # Where the other proofs would read all rows, a few more steps cost less.
    is_sampled = isinstance(preconditioner, Factored) and not preconditioner.gram.hessian.sample.is_whole
    if quick := by_penalty(objective, point, target, 1 if is_sampled else NEAR_MISS):
        return quick
    if not isinstance(preconditioner, Factored):
        return _by_conjugate_gradient(objective, curvature, point, target)
    found = _by_factor(objective, preconditioner, point) if preconditioner.resolves else Certificate(math.inf)
    if found.gap < math.inf or is_sampled or not objective.penalty.guarantees_minimum:
        return found
    # An exact solve chases rounding errors along directions that only a weak penalty holds. This one stops short.
    return min(found, _by_conjugate_gradient(objective, curvature, point, target), key=lambda each: each.gap)


def by_penalty(objective: Objective, point: Point, target: float, excess: float) -> Certificate | None:
    """The penalty pays for the weights' whole gradient, and a few rows move to cancel the bias's. It takes no pass."""
    (data, penalty), layout, residual = objective, objective.data.layout, point.gradient
    if not (penalty.guarantees_minimum and penalty.is_smooth) or penalty.duality_gap(residual) > 4 * excess * target:
        return None
    if (rounding := _rounding(objective)) > target / 64:
        return None
    t, divergence = 0.0, 0.0
    if layout.has_bias:
        column = data.add_up(
            data.design.transposed_times(chunk.X, data.curvatures(chunk, point.theta).mul_(chunk.shares))
            for chunk in Sample(data, max(BIAS_ROWS, data.rows / 64))
        )
        t = float(layout.bias(residual) / layout.bias(column))
        residual, divergence = residual - t * column, t * float(layout.bias(residual))
    if not abs(t) <= MAX_T:
        return None
    gap = divergence / (2 * (1 - abs(t))) + (math.sqrt(penalty.duality_gap(residual)) + math.sqrt(rounding)) ** 2
    return Certificate(gap) if gap <= excess * target else None


def _rounding(objective: Objective) -> float:
    """The most that the penalty may have to pay for rounding in the gradient."""
    return objective.penalty.duality_gap(4 * EPSILON * np.sqrt(objective.data.mean_square))


class _Shifts(NamedTuple):
    """One chunk's part of the dual point. The solve's error e adds at most e·`reach` to any t."""

    largest_t: float = 0.0
    reach: float = 0.0
    largest_ratio: float = 1.0  # of t to the logit's move
    largest_move: float = 0.0
    divergence: float = 0.0  # Σ share·curvature·t²
    left_out: float = 0.0  # the sum of the leverages of the rows that keep q = ŷ
    sensitivity: np.ndarray | float = 0.0  # of t to rounding in each entry of the gradient, among the examined rows


def _by_factor(objective: Objective, preconditioner: Factored, point: Point) -> Certificate:
    """Only the factor's own rows move, each as far as its weight in the sample asks. The rest keep q = ŷ."""
    data, penalty, factor = objective.data, objective.penalty, preconditioner.factor
    step = -factor.solve(point.gradient)
    noise = math.sqrt(preconditioner.noise * point.cost)
    likely_error = SETTLED_MOVE * math.sqrt(abs(dot(point.gradient, step))) + noise
    parts, residual = [_Shifts()], np.zeros_like(step)
    for chunk in preconditioner.gram.hessian.chunks():
        part, change = _shift_chunk(objective, factor, chunk, point.theta, step, likely_error, noise)
        parts.append(part)
        residual += change
    residual = penalty.add_gradient(step, data.ranks.all_reduce(residual) + point.gradient)
    error = NORM_RATIO * math.sqrt(abs(dot(residual, factor.solve(residual))))

    parts = [part for shard in data.ranks.all_gather(lambda: parts) for part in shard]
    largest_t = float(np.max([part.largest_t + error * part.reach for part in parts]))
    if sensitive := [part.sensitivity for part in parts if isinstance(part.sensitivity, np.ndarray)]:
        largest_t += EPSILON * dot(np.max(sensitive, 0), objective.gradient_magnitudes(point.theta))
    if not (largest_t <= MAX_T and sum(part.left_out for part in parts) <= MAX_SHARE_LEFT_OUT):
        return Certificate(math.inf, step)
    length = math.sqrt(sum(part.divergence for part in parts) + 2 * penalty.smooth_value(step))
    length += (error + noise) * math.sqrt(max(part.largest_ratio for part in parts))
    return Certificate(length**2 / (2 * (1 - largest_t)), step, max(part.largest_move for part in parts))


def _shift_chunk(
    objective: Objective,
    factor: Factor,
    chunk: Chunk,
    theta: np.ndarray,
    step: np.ndarray,
    likely_error: float,
    noise: float,
) -> tuple[_Shifts, np.ndarray]:
    """Also gives the change in the gradient. A row's leverage ω·aᵀH⁻¹a is at most 1, which serves for most."""
    data, omega = objective.data, chunk.weights
    moves, is_absent = torch.empty_like(omega), omega == 0
    change = data.design.normal_product(chunk.X, omega, step, moves)
    ratios = (omega / data.curvatures(chunk, theta).mul_(chunk.shares)).masked_fill_(is_absent, 0)
    sizes, reaches = moves.abs().masked_fill_(is_absent, 0), omega.rsqrt().mul_(ratios).masked_fill_(is_absent, 0)
    t = (ratios * sizes).add_(reaches, alpha=noise)
    is_plain = (t.add(reaches, alpha=likely_error) <= MAX_T / 2) & (sizes <= SETTLED_MOVE)
    changes, left_out = omega * moves, 0.0
    sensitivity: np.ndarray | float = 0.0

    def measures() -> Tensor:
        divergence = (changes * moves).mul_(ratios).sum()
        return torch.cat([torch.stack([t, reaches, ratios, sizes]).amax(1), divergence[None]])

    all_plain, change, measured = to_host(is_plain.all(), change, measures())
    if not all_plain:
        height = max(LEVERAGE_ROWS, torch_ops.chunk_entries(omega.device) // (32 * data.layout.size))
        for rows in (~is_plain).nonzero()[:, 0].split(height):
            leverages, responses = _leverages(objective, factor, take_rows(chunk.X, rows), omega[rows])
            t[rows] = ratios[rows] * sizes[rows]
            reaches[rows] *= NORM_RATIO * leverages.sqrt()
            is_kept = (t[rows] <= MAX_T / 2) & (leverages > NEGLIGIBLE_LEVERAGE)
            sizes[rows] = sizes[rows].clamp(max=1) * leverages
            for values in (t, reaches, ratios, changes):
                values[rows] = values[rows].where(is_kept, 0)
            kept, leverage, ratio = to_host(is_kept, leverages, ratios[rows])
            left_out += float(leverage[~kept].sum())
            if kept.any():
                felt = np.abs(factor.unwhiten(responses[kept])) * ratio[kept, None]
                sensitivity = np.maximum(sensitivity, NORM_RATIO**2 * felt.max(0))
        change, measured = to_host(data.design.transposed_times(chunk.X, changes) if left_out else change, measures())
    return _Shifts(*measured.tolist(), left_out=left_out, sensitivity=sensitivity), change  # type: ignore[misc]


def _leverages(objective: Objective, factor: Factor, X: Tensor, omega: Tensor) -> tuple[Tensor, Tensor]:
    """These rows' leverages, or bounds that show them to be negligible; and the rows whitened, where they are not."""
    design, inverse_squares = objective.data.design, np.zeros(objective.data.layout.size)
    inverse_squares[factor.order] = (factor.scale * factor.least_singular_value / 8) ** -2.0
    leverages = design.times(X, inverse_squares, squared=True).mul_(omega)
    whitened = torch.zeros(len(omega), factor.rank, dtype=factor.dtype, device="cpu")
    if len(rows := (~(leverages <= NEGLIGIBLE_LEVERAGE)).nonzero()[:, 0]):
        places, dense = map(torch.from_numpy, to_host(rows, design.dense_rows(take_rows(X, rows))))
        whitened[places] = solved = factor.whiten(dense)
        leverages[rows] = to_device(solved.double().square().sum(1), omega.device) * omega[rows]
    return leverages, whitened


def _by_conjugate_gradient(objective: Objective, curvature: Curvature, point: Point, target: float) -> Certificate:
    """All rows move. What the solve leaves over is paid for through the penalty, or must be rounding."""
    data, penalty, layout = objective.data, objective.penalty, objective.data.layout
    hessian, is_fixed = Hessian.at(Sample(data), point.theta), np.ones(layout.size, bool)
    is_fixed[curvature.free] = False
    # Where the penalty is too weak to pay for rounding in the gradient, the proof is for an X within rounding of ours.
    rounding = _rounding(objective)
    floor = None
    if rounding > target / 64:
        magnitudes = objective.gradient_magnitudes(point.theta)
        if np.count_nonzero(EPSILON * magnitudes > MAX_SWAMPING * data.typical_size) > 1:
            return Certificate(math.inf)  # between them, these columns' huge entries could hide a direction
        rounding, floor = 0.0, np.minimum(BACKWARD_ERROR * magnitudes, MAX_FLOOR * data.typical_size)
    bias_column = hessian.moment(squared=False)
    bias_curvature = math.inf if is_fixed[layout.bias_index] else float(layout.bias(bias_column))

    def unexplained(residual: np.ndarray) -> float:
        """The gap that this residual adds, once the bias has taken up its own entry."""
        rest = residual - bias_column * (layout.bias(residual) / bias_curvature)
        rest[is_fixed] = 0
        return penalty.duality_gap(rest if floor is None else np.maximum(np.abs(rest) - floor, 0))

    # A solve's own residual drifts, so each round takes the true one from the rows, and the next solves for that.
    limit = min(
        MAX_ITERATIONS, max(curvature.matrix_price(), LEAST_ITERATIONS) if curvature.affords_matrix() else math.inf
    )
    step, residual = np.zeros(layout.size), point.gradient
    shifts = RowShifts(hessian, [(chunk.weights, 1.0) for chunk in hessian.chunks()])
    for _ in range(REFINEMENTS):
        for count, iterate in enumerate(conjugate_gradient(hessian, penalty, curvature.preconditioner.solve, residual)):
            if count >= limit or unexplained(iterate.residual) <= target / 3:
                break
        curvature.age, limit, correction = curvature.age + count, limit - count, iterate.step
        layout.bias(correction)[...] -= layout.bias(iterate.residual) / bias_curvature
        change, largest_t, divergence = shifts.add(correction)
        step, residual = step + correction, penalty.add_gradient(correction, change + residual)
        largest_t += abs(float(layout.bias(residual)) / bias_curvature)
        if not largest_t <= MAX_T:
            return Certificate(math.inf, step)
        if (left_over := unexplained(residual)) <= target / 2 or limit <= 0:
            break
    length = math.sqrt(divergence + 2 * penalty.smooth_value(step)) + math.sqrt(2 * left_over) + math.sqrt(2 * rounding)
    return Certificate(length**2 / (2 * (1 - largest_t)), step, largest_t)

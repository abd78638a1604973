"""Preconditioned L-BFGS (Nocedal, 1980), and gradient descent as its case with no memory."""

import math

import numpy as np

from ..curvature.schedule import Curvature
from ..data.products import dot, times
from ..objective import Objective, Point
from ..state import State
from .line_search import NEWTON_WOLFE, WOLFE, line_search
from .rule import StepRule

MEMORY = 10
DESCENT_PASSES_PER_PRECONDITIONER = 50


class Memory:
    """Recent steps s and gradient changes y, in the compact form of Byrd, Nocedal and Schnabel (1994).

    The preconditioner P is linear, so P·y is a difference of its steps, and y itself need not be kept.
    A direction then takes two sweeps over what is stored, where the two-loop recursion takes five.
    """

    def __init__(self, size: int) -> None:
        self._size, self._rate = size, 1.0
        self._slots: list[int] = []  # oldest first
        self._vectors = np.empty((size, 2, 0))  # s and P·y
        self._with_changes = np.zeros((size, 2, size))  # their products with each y that is no older
        self._before: tuple[Point, np.ndarray, np.ndarray] | None = None

    def direction(self, point: Point, newton_step: np.ndarray) -> np.ndarray:
        slot, used = self._store(point, newton_step), len(self._slots)
        stored = self._vectors[:used].reshape(2 * used, len(newton_step))
        with_gradient = np.zeros((self._size, 2))
        with_gradient[:used] = times(stored, point.gradient).reshape(used, 2)
        if slot is not None and self._before is not None:
            newest = self._with_changes[slot, :, slot].copy()
            self._with_changes[:, :, slot], self._with_changes[slot, :, slot] = with_gradient - self._before[2], newest
        self._before = point, newton_step, with_gradient
        if not used:
            return self._rate * newton_step
        order = np.array(self._slots)
        sy, ypy = self._with_changes[order][:, :, order].transpose(1, 0, 2) * np.tri(used).T
        inverse = np.linalg.inv(sy)
        shares = inverse @ with_gradient[order, 0]
        ypy_shares = ypy @ shares + shares @ ypy - ypy.diagonal() * shares
        mix = np.empty((used, 2))
        mix[order, 0] = (self._rate * (with_gradient[order, 1] - ypy_shares) - sy.diagonal() * shares) @ inverse
        mix[order, 1] = self._rate * shares
        return self._rate * newton_step + times(stored.T, mix.ravel())

    def _store(self, point: Point, newton_step: np.ndarray) -> int | None:
        """Learns from the step that led here, if J curved along it, and gives its slot."""
        if self._before is None:
            self._vectors = np.empty((self._size, 2, len(newton_step)))
            return None
        before, step_before, _ = self._before
        step, change, solved = point.theta - before.theta, point.gradient - before.gradient, step_before - newton_step
        curvature, length = dot(step, change), dot(solved, change)
        if not (curvature > 0 and length > 0):
            return None
        self._rate = curvature / length
        if not self._size:
            return None
        slot = self._slots.pop(0) if len(self._slots) == self._size else len(self._slots)
        self._slots.append(slot)
        self._vectors[slot, 0], self._vectors[slot, 1] = step, solved
        self._with_changes[slot, :, slot] = curvature, length
        return slot


class Lbfgs(StepRule):
    def __init__(self, objective: Objective, curvature: Curvature, memory: int | None = None) -> None:
        super().__init__(objective, curvature)
        self._memory = Memory(MEMORY if memory is None else memory)

    def step(self, state: State) -> Point | None:
        direction = self._memory.direction(state.point, state.newton_step)
        if self.objective.data.is_flat(state.point.theta):
            # From zero weights the decrement is R², and 1 / (1 − R²) stretches the step to Fisher's discriminant.
            direction /= 1 - min(2 * state.estimate, 0.8)
        return line_search(self.evaluate, state.point, direction, NEWTON_WOLFE if state.is_careful else WOLFE)

    def wants_preconditioner(self, state: State) -> bool:
        """Is progress slower than a new one would make it, and the rest of the way dearer than building it?"""
        curvature = self.curvature
        is_slow = state.rate > min(0.25, 3 * curvature.fresh_rate())
        rate = min(math.sqrt(state.rate * (state.rate_before or state.rate)), 1)
        rest = state.estimate * rate ** (min(curvature.matrix_price(), 10) + 1)
        return is_slow and rest > state.goal and (curvature.has_paid_for_matrix() or curvature.has_outlived_diagonal())


class GradientDescent(Lbfgs):
    """Steps along the preconditioned gradient, of Barzilai and Borwein's length (1988)."""

    patience = 30  # its progress comes in bursts

    def __init__(self, objective: Objective, curvature: Curvature) -> None:
        super().__init__(objective, curvature, memory=0)

    def wants_preconditioner(self, state: State) -> bool:
        passes = DESCENT_PASSES_PER_PRECONDITIONER
        return self.curvature.age >= passes and (
            self.curvature.has_paid_for_matrix() or self.curvature.age >= 4 * passes
        )

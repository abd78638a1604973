"""Fits for one penalty after another, each of which starts where the last one ended."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from .curvature.kernel_matrix import KernelMatrix
from .curvature.schedule import WORTH_PASSES, Curvature
from .data.dataset import Dataset
from .firth import minimise_firth
from .likelihood import Baselines, baselines, null_bias
from .objective import Objective, Point
from .penalties import Penalty
from .set_aside import Outcome, minimise
from .solver import Settings, Status
from .steps import row_space, subsample
from .steps.together import Together
from .working_set import WorkingSet

Report = Callable[[float], object]
KEPT_ENTRIES = 2**27  # of all paths' Gram matrices together
USUAL_WIDTH = 2000  # of the widest that wide data gets


def keeps_matrices(data: Dataset, paths: int) -> bool:
    return paths * min(data.layout.size, USUAL_WIDTH) ** 2 <= KEPT_ENTRIES


class Path:
    """For one label."""

    def __init__(self, data: Dataset, settings: Settings, report: Report, kernel: Callable[[], KernelMatrix]) -> None:
        self.data, self._settings, self._report, self._kernel = data, settings, report, kernel
        self._null_bias = null_bias(data)
        is_textbook = settings.lr is not None and not self.has_one_class  # that descent starts from 0
        self.theta = data.layout.join(np.zeros(data.layout.columns), 0.0 if is_textbook else self._null_bias)
        self._last: tuple[Point, Penalty] | None = None
        self.forget_matrices()

    def forget_matrices(self) -> None:
        self._curvature = Curvature(self.data)
        self._working_set: WorkingSet | None = None
        self._row_space: row_space.RowSpace | None = None

    @property
    def has_one_class(self) -> bool:
        return self.data.layout.has_bias and self.data.response.has_one_class

    @cached_property
    def baselines(self) -> Baselines:
        return baselines(self.data, self._null_bias)

    def point(self, penalty: Penalty) -> Point:
        """Where it stands, under this penalty."""
        objective = Objective(self.data, penalty)
        self._last = self._last or (objective.evaluate(self.theta), penalty)
        return objective.repriced(*self._last)

    def strongest_l1(self, penalty: Penalty) -> float:
        """The least that keeps every weight at 0, in this penalty's scales. For a path that has not moved yet."""
        slopes = np.abs(self.data.layout.weights(self.point(penalty).gradient))
        return float((slopes if penalty.scales is None else slopes / penalty.scales).max(initial=0))

    def solve(self, penalty: Penalty, head_start: tuple[Point, list[float]] | None = None) -> Outcome:
        """A head start is a point that was found some other way, and the costs on the way to it."""
        objective, settings = Objective(self.data, penalty), self._settings
        if self.has_one_class:
            return Outcome(objective, settings, Status.SEPARATED, point := self.point(penalty), [point.cost])
        if head_start is None and self._last is None and subsample.suits(objective, settings):
            head_start = subsample.approach(objective, self.theta)
        start, costs = head_start or (self.point(penalty), [])
        rest = settings._replace(max_iter=settings.max_iter - len(costs))
        if settings.firth:
            outcome, costs = minimise_firth(self.data, settings, start, self._report), []
        elif penalty.is_smooth:
            outcome = minimise(objective, self._curvature, rest, start, self._report, self._in_row_space(penalty))
        else:
            self._working_set = self._working_set or WorkingSet(self.data)
            outcome = self._working_set.minimise(objective, rest, start, self._report)
        outcome.history[:0], outcome.settings = costs, settings
        self.theta, self._last = outcome.point.theta, (outcome.point, penalty)
        return outcome

    def _in_row_space(self, penalty: Penalty) -> row_space.RowSpace | None:
        if not (penalty.is_round and self._settings.solver == "auto" and row_space.suits(self.data)):
            return None
        if self._row_space is None and self._curvature.matrix_price() > WORTH_PASSES:
            self._row_space = row_space.RowSpace(self.data, self._kernel())
        return self._row_space


class Shared:
    """What the labels of one X and its weights have in common. Each part is made when it is first needed."""

    def __init__(self, data: Dataset, labels: int, standardize: bool) -> None:
        self.data, self.together = data, Together(data, labels)
        self._standardize = standardize

    def penalty(self, l1: float, l2: float) -> Penalty:
        return Penalty(l2, l1, self.data.spread if self._standardize and (l1 or l2) else None)

    @cached_property
    def kernel(self) -> KernelMatrix:
        return KernelMatrix(self.data)


class Paths:
    """For a group of labels. Where it pays they approach their minima together; the solver gives each its verdict."""

    def __init__(self, shared: Shared, labels: list[Dataset], settings: Settings, report: Report) -> None:
        self._shared, self._settings, self._report = shared, settings, report
        self.each = [Path(data, settings, report, lambda: shared.kernel) for data in labels]

    def solve(self, l1: float, l2: float, forget: bool = False) -> Iterator[Outcome]:
        """`forget` frees each label's matrices once it is solved."""
        penalty, together = self._shared.penalty(l1, l2), self._shared.together
        paths, starts = [path for path in self.each if not path.has_one_class], {}
        if together.suits(penalty, len(paths), self._settings):
            responses, thetas = [path.data.response for path in paths], np.array([path.theta for path in paths])
            starts = dict(
                zip(paths, together.approach(responses, thetas, penalty, self._settings, self._report), strict=True)
            )
        for path in self.each:
            yield path.solve(penalty, starts.get(path))
            if forget:
                path.forget_matrices()

"""A fit's checked data and settings, with its labels in groups."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .data.dataset import Dataset
from .data.label_matrix import LabelMatrix
from .solver import Settings

LEAST_GROUP, MOST_GROUP = 32, 256  # labels at a time; a matmul for 32 is within a fifth of its peak
GROUP_TARGETS = 2**26


class Problem(NamedTuple):
    data: Dataset  # with the first label
    label_matrix: LabelMatrix | None
    settings: Settings
    standardize: bool
    report: Callable[[float], object]  # told the cost after each step
    announce: Callable[[str], object]  # told what is being worked on

    @property
    def label_count(self) -> int:
        return 1 if self.label_matrix is None else self.label_matrix.count

    def groups(self) -> Iterator[list[Dataset]]:
        """Each label's data, as many at a time as are worth solving together."""
        size = min(MOST_GROUP, max(LEAST_GROUP, GROUP_TARGETS // self.data.rows))
        size = -(-self.label_count // -(-self.label_count // size))  # even groups
        for first in range(0, self.label_count, size):
            yield [self._of_label(label) for label in range(first, min(first + size, self.label_count))]

    def _of_label(self, label: int) -> Dataset:
        if self.label_matrix is None:
            return self.data
        try:
            return self.data.with_response(self.data.response.with_labels(self.label_matrix[label], self.data.ranks))
        except ValueError as error:
            raise ValueError(f"for label {label}, {error}") from None

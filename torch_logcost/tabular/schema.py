"""What a model knows of the table that it was fitted to. Pickled units name these classes."""

from typing import NamedTuple


class Column(NamedTuple):
    name: str
    levels: list[str] | None = None  # of a category, the baseline first
    # How a number was spelled; None where it did not come as text.
    decimal: str | None = None
    percent: bool | None = None


class Classes(NamedTuple):
    positive: str = "1"
    negative: str = "0"
    against_rest: bool = False  # every other value is negative


class Schema(NamedTuple):
    columns: list[Column]
    target: str
    classes: Classes
    positions: list[str] | None = None  # every column of a training table that had no names
    missing: list[str] | None = None  # the user's own markers
    trials: str | None = None
    offset: str | None = None  # the column that is added to each logit

    @classmethod
    def unnamed(cls, width: int, classes: Classes, is_sparse: bool) -> "Schema":
        """For a matrix. Its columns are named as those of a file with no header are, or of an svmlight file."""
        names = [str(j) if is_sparse else f"column{j + 1}" for j in range(width)]
        target = "label" if is_sparse else f"column{width + 1}"
        return cls([Column(name) for name in names], target, classes, [*names, target])

    @property
    def feature_names(self) -> list[str]:
        """One for each weight."""
        return [
            feature
            for name, levels, *_ in self.columns
            for feature in ([name] if levels is None else [f"{name}={level}" for level in levels[1:]])
        ]

"""What a model knows of the table that it was fitted to."""

from typing import NamedTuple


class Column(NamedTuple):
    name: str
    levels: list[str] | None = None  # of a category, the baseline first


class Schema(NamedTuple):
    columns: list[Column]
    target: str
    positive_class: str
    negative_class: str
    positions: list[str] | None = None  # every column of a training file that had no header

    @property
    def feature_names(self) -> list[str]:
        """One for each weight."""
        return [
            feature
            for name, levels in self.columns
            for feature in ([name] if levels is None else [f"{name}={level}" for level in levels[1:]])
        ]

"""A column once it is read: numbers with NaN where missing, the stored entries of a sparse column, or categories."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from . import cells


class Stored(NamedTuple):
    rows: np.ndarray
    values: np.ndarray
    length: int

    def dense(self) -> np.ndarray:
        values = np.zeros(self.length)
        values[self.rows] = self.values
        return values


class Categories(NamedTuple):
    levels: list[str]
    codes: np.ndarray  # −1 where the value is missing

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> "Categories":
        distinct = np.unique(values[values == values])
        codes = np.where(values == values, np.searchsorted(distinct, values), -1)
        return cls([cells.number_text(value) for value in distinct.tolist()], codes)

    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    def held(self) -> list[str]:
        return [level for level, count in zip(self.levels, self.counts(), strict=True) if count]

    def take(self, rows: np.ndarray | slice) -> "Categories":
        return Categories(self.levels, self.codes[rows])

    def recoded(self, levels: list[str], code_of: dict[str, int] | None = None) -> "Categories":
        """In terms of other levels. A level that `code_of` lacks becomes −1; by default it holds the same spellings."""
        if code_of is None:
            code_of = {level: code for code, level in enumerate(levels)}
        new = np.array([*(code_of.get(level, -1) for level in self.levels), -1], np.int32)
        return Categories(levels, self.codes if np.array_equal(new[:-1], range(len(new) - 1)) else new[self.codes])

    def matched(self, levels: list[str]) -> "Categories":
        """In terms of a model's levels: by spelling, or else by meaning where only one level has that meaning."""
        exact = {level: code for code, level in enumerate(levels)}
        unknown, meant = [level for level in self.levels if level not in exact], defaultdict(set)
        for level, code in exact.items() if unknown else ():
            meant[cells.meaning(level)].add(code)

        def code_of(level: str) -> int:
            codes = meant[cells.meaning(level)] | {exact[text] for text in cells.as_numbers(level) if text in exact}
            return codes.pop() if len(codes) == 1 else -1

        return self.recoded(levels, exact | {level: code_of(level) for level in unknown})


Values = np.ndarray | Stored | Categories


def in_order(levels: Iterable[str]) -> list[str]:
    """By value if all are numbers, else as text."""
    distinct = set(levels)
    by_value = all(map(cells.is_plain_number, distinct))
    return sorted(distinct, key=lambda level: (cells.meaning(level) if by_value else 0, level.casefold(), level))


def is_missing(values: Values) -> np.ndarray:
    if isinstance(values, Categories):
        return values.codes < 0
    return np.isnan(values.dense() if isinstance(values, Stored) else values)


def has_missing(values: Values) -> bool:
    if isinstance(values, Categories):
        return bool(values.codes.min(initial=0) < 0)
    return bool(np.isnan((values.values if isinstance(values, Stored) else values).min(initial=0)))

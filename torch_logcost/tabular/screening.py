"""Finds columns that would make nonsense of a fit: row names, identifiers, dates, free text and careless spellings."""

import re

import numpy as np

from .cells import DATE, loosely
from .values import Categories

MAX_LEVELS = 10_000
ROW_NAMES = re.compile(r"(?i)row[._ ]?names?|unnamed: 0(\.\d+)*|\.\.\.1|__index_level_\d+__")
IDENTIFIER_NAME = re.compile(r"(?i:(.*[\W_])?(id|index|row[._ ]?(no|number)?)|no\.?|#)|.*[a-z](Id|ID)")
RESAVED_ROW_NAMES = re.compile(r"X(\.\d+)?")  # what R calls row names that it reads back as a column
LEAST_COUNTING_ROWS = 20


class Unusable(Exception):
    """Why a column is left out."""


def screen_levels(values: Categories) -> None:
    count, rows = len(values.levels), np.count_nonzero(values.codes >= 0)
    if not rows:
        raise Unusable("is empty")
    some = values.levels[:1000]
    if sum(re.fullmatch(DATE, level) is not None for level in some) > len(some) / 2:
        raise Unusable("holds dates")
    if count > max(20, rows / 2) or count == rows > 4:
        raise Unusable(f"looks like an identifier or free text ({count:,} different values in {rows:,} rows)")


def screen_numbers(name: str, values: np.ndarray, is_unnamed_first: bool, follows_row_names: bool) -> None:
    """A column that counts up under an ordinary name, such as a year or a dose, is a feature."""
    if np.isnan(values[:1]).all() and np.isnan(values).all():
        raise Unusable("is empty")
    is_named = IDENTIFIER_NAME.fullmatch(name) or (follows_row_names and RESAVED_ROW_NAMES.fullmatch(name))
    if is_named or is_unnamed_first:
        present = np.sort(values[~np.isnan(values)])
        gaps = np.diff(present)
        if is_named and len(present) > 4 and gaps.all() and not (present % 1).any():
            raise Unusable("looks like an identifier")
        if len(present) >= LEAST_COUNTING_ROWS and (gaps == 1).all() and present[0] in (0, 1):
            raise Unusable("counts the rows")


def refuse_many_levels(name: str, levels: list[str]) -> None:
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"column {name!r} has {len(levels):,} different values, past the limit of {MAX_LEVELS:,} levels"
        )


def refuse_two_spellings(name: str, levels: list[str], remedy: str) -> None:
    spelling: dict[str, str] = {}
    for level in levels:
        if (other := spelling.setdefault(loosely(level), level)) != level:
            raise ValueError(f"column {name!r} has both {other!r} and {level!r}; spell them alike, or {remedy}")

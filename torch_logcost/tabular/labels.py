"""Turns a target into y, and says which class is positive."""

from collections import Counter

import numpy as np

from .._text import listing
from .schema import Classes
from .values import Categories, in_order

SIGNS = [{"+", "-"}, {"+", "−"}]


def choose_classes(subject: str, counts: Counter[str], positive: str | None = None, advice: str = "") -> Classes:
    """Of two values the later in sorted order is positive, which suits 0/1, −1/+1, false/true and no/yes."""
    spellings: dict[str, str] = {}
    for level, _ in counts.most_common():  # each class under its commonest spelling
        spellings.setdefault(level.casefold(), level)
    levels = in_order(spellings.values())
    levels = levels[::-1] if set(levels) in SIGNS else levels
    if len(levels) == 1:
        raise ValueError(f"{subject} has only one class, {levels[0]!r}; a fit needs two")
    if positive is None:
        if len(levels) != 2:
            raise ValueError(f"{subject} has {len(levels):,} values ({listing(levels)}) where it needs two{advice}")
        return Classes(levels[1], levels[0])
    chosen = int(Categories([positive.strip()], np.zeros(1, int)).matched(levels).codes[0])
    if chosen < 0:
        raise ValueError(f"--positive is {positive!r}, but the classes are {listing(levels)}")
    if len(levels) == 2:
        return Classes(levels[chosen], levels[1 - chosen])
    return Classes(levels[chosen], f"not {levels[chosen]}", against_rest=True)


def class_counts(target: Categories) -> Counter[str]:
    return +Counter(dict(zip(target.levels, target.counts().tolist(), strict=True)))


def are_fractions(target: np.ndarray) -> bool:
    """Whether these are shares of positives, and not the names of classes."""
    return bool(((target > 0) & (target < 1)).any() and np.nanmin(target) >= 0 and np.nanmax(target) <= 1)


def as_categories(target: np.ndarray | Categories) -> Categories:
    if isinstance(target, Categories):
        return target
    low, high = (target.min(), target.max()) if len(target) else (0, 0)
    if low < high and ((is_high := target == high) | (target == low)).all():  # two classes need no sorting
        return Categories(Categories.of_numbers(np.array([low, high])).levels, is_high.view(np.int8))
    return Categories.of_numbers(target)


def encode_labels(target: np.ndarray | Categories, classes: Classes) -> np.ndarray:
    """y, with NaN for a value that is missing or of neither class."""
    if not isinstance(target, Categories) and {*classes[:2]} == {"0", "1"} and are_fractions(target):
        return target if classes.positive == "1" else 1 - target
    found = as_categories(target)
    codes = Categories(found.levels, np.arange(len(found.levels))).matched([classes.negative, classes.positive]).codes
    labels = np.where(codes < 0, 0 if classes.against_rest else np.nan, codes)
    return np.append(labels, np.nan)[found.codes]

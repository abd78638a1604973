"""Turns the target column into y, and says which class is positive."""

from typing import NamedTuple

import numpy as np

from .cells import is_plain_number, listing, number_text
from .columns import Categories, of_numbers


class Labels(NamedTuple):
    y: np.ndarray
    positive_class: str
    negative_class: str
    are_counts: bool = False


def encode_labels(
    name: str, target: np.ndarray | Categories, weight: np.ndarray | None, positive: str | None
) -> Labels:
    """Of two values the later in sorted order is positive, which suits 0/1, −1/+1, false/true and no/yes."""
    if isinstance(target, Categories):
        labels = _two_classes(name, _ignoring_case(target))
    elif ((target == target.min()) | (target == target.max())).all() and not 0 < target.min() <= target.max() < 1:
        labels = _two_classes(name, of_numbers(target))
    elif target.min() >= 0 and target.max() <= 1:
        labels = Labels(target, "1", "0")
    elif weight is not None and ((target >= 0) & (target <= weight) & (target % 1 == 0) & (weight % 1 == 0)).all():
        labels = Labels(target / np.maximum(weight, 1), "1", "0", are_counts=True)
    else:
        labels = _two_classes(name, of_numbers(target))
    if positive is None or _same(positive, labels.positive_class):
        return labels
    if _same(positive, labels.negative_class):
        return Labels(1 - labels.y, labels.negative_class, labels.positive_class, labels.are_counts)
    raise ValueError(
        f"--positive is {positive!r}, but the classes are {listing([labels.negative_class, labels.positive_class])}"
    )


def _same(given: str, label: str) -> bool:
    given = given.strip()
    return label.casefold() in (given.casefold(), number_text(float(given)) if is_plain_number(given) else None)


def _ignoring_case(target: Categories) -> Categories:
    """Each class under its commonest spelling."""
    spelling = {
        target.levels[code].casefold(): target.levels[code]
        for code in np.argsort(np.bincount(target.codes), kind="stable")
    }
    code_of = {key: code for code, key in enumerate(sorted(spelling))}
    return target.recoded(
        [spelling[key] for key in code_of], {level: code_of[level.casefold()] for level in target.levels}
    )


def _two_classes(name: str, target: Categories) -> Labels:
    if len(target.levels) == 1:
        raise ValueError(f"the target {name!r} has only one class, {target.levels[0]!r}; a fit needs two")
    if len(target.levels) > 2:
        raise ValueError(
            f"the target {name!r} has {len(target.levels):,} values ({listing(target.levels)}) where it needs two; "
            "mend it, or choose another with --target"
        )
    return Labels(target.codes.astype(np.float64), target.levels[1], target.levels[0])

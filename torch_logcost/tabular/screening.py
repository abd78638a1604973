"""Refuses columns that would make nonsense of a fit: identifiers, dates, free text and careless spellings."""

import re

import numpy as np

from .cells import DATE, loosely
from .columns import Categories

MAX_LEVELS = 10_000
IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|index|row[._ ]?(names?|no|number)?)|no\.?|#|unnamed: 0)|.*[a-z](Id|ID)"
)


def objection(name: str, values: np.ndarray | Categories, is_first: bool, is_chosen: bool) -> str | None:
    """What is wrong with this column as a feature. Naming it in an option overrules a mere suspicion."""
    if isinstance(values, Categories):
        count, rows = len(values.levels), np.count_nonzero(values.codes >= 0)
        if count > MAX_LEVELS:
            return f"has {count:,} different values, past the limit of {MAX_LEVELS:,} levels"
        if is_chosen or not count:
            return None
        if sum(re.fullmatch(DATE, level) is not None for level in values.levels) > count / 2:
            return "holds dates"
        if count > max(20, rows / 2) or count == rows > 4:
            return f"looks like an identifier or free text ({count:,} different values in {rows:,} rows)"
    elif not is_chosen and ((named := IDENTIFIER_NAME.fullmatch(name)) or is_first):
        present = values[~np.isnan(values)]
        counts_rows = len(present) >= 20 and (np.diff(present) == 1).all()
        if counts_rows or (
            named and len(present) > 4 and not (present % 1).any() and len(np.unique(present)) == len(present)
        ):
            return "looks like an identifier"
    return None


def refuse_two_spellings(name: str, levels: list[str]) -> None:
    spelling: dict[str, str] = {}
    for level in levels:
        if (other := spelling.setdefault(loosely(level), level)) != level:
            raise ValueError(
                f"column {name!r} has both {other!r} and {level!r}; "
                "spell them alike, or keep them apart with --categorical"
            )

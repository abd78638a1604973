"""The one kind of table that every file and data frame becomes."""

import difflib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._text import listing

MAX_COLUMNS = 50_000


@dataclass
class Table:
    columns: dict[str, Any]  # pyarrow chunked arrays, or `Stored`
    empty_rows: np.ndarray  # nothing but separators, as spreadsheets save them
    has_header: bool = True
    row_names: set[str] = field(default_factory=set)  # columns that the format itself marks as such
    sparse: Any = None  # an svmlight file's features, by their own indices
    notes: list[str] = field(default_factory=list)
    missing: list[str] | None = None  # the user's own markers
    # A text table has no nulls or numbers of its own, only spellings of them.
    separator: str | None = None  # None for any other table
    decimal: str | None = None  # None where the first lines do not settle it
    is_decimal_given: bool = False
    has_nulls: bool = True

    @classmethod
    def of(cls, names: list[str], columns: list[Any], **details: Any) -> "Table":
        """Names the unnamed columns by position. Those in front are row names, and empty ones are left out."""
        table = cls({}, np.zeros(len(columns[0]) if columns else 0, bool), **details)
        kept = [
            (name.strip() or f"column{position}", column)
            for position, (name, column) in enumerate(zip(names, columns, strict=True), 1)
            if name.strip() or column.null_count < len(column)
        ]
        if repeated := [name for name, count in Counter(name for name, _ in kept).items() if count > 1]:
            raise ValueError(f"more than one column is named {listing(repeated)}")
        table.columns = dict(kept)
        if table.has_header:
            unnamed = next((position for position, name in enumerate(names) if name.strip()), 0)
            table.row_names |= {f"column{position + 1}" for position in range(unnamed)}
        return table

    @property
    def rows(self) -> int:
        return len(self.empty_rows)

    def find(self, name: str) -> str:
        return find_name(name, self.columns, "" if self.has_header else "the file has no header, and ")

    def has(self, name: str) -> bool:
        return name in self.columns or any(known.casefold() == name.casefold() for known in self.columns)


def find_name(name: str, names: dict[str, Any], preface: str = "") -> str:
    """The column of that name, in any letter case if that is not ambiguous."""
    if name in names:
        return name
    alike = [known for known in names if known.casefold() == name.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    nearest = alike or difflib.get_close_matches(name, names, cutoff=0.5)
    hint = f"the nearest names are {listing(nearest)}" if nearest else f"the columns are {listing(list(names), 12)}"
    raise ValueError(f"there is no column {name!r}; {preface}{hint}")


def check_width(count: int, limit: int = MAX_COLUMNS) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} columns, and the limit is {limit:,}")

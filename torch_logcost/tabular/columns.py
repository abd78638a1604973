"""Reads one column of a table as numbers or as categories."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import cells
from .tables import Table


class Categories(NamedTuple):
    levels: list[str]
    codes: np.ndarray  # −1 where the value is missing

    def among(self, rows: np.ndarray) -> "Categories":
        """These rows alone, with the levels that they hold, sorted."""
        codes = self.codes[rows]
        held = [self.levels[code] for code in np.flatnonzero(np.bincount(codes, minlength=1))]
        by_value = all(map(cells.is_plain_number, held))
        levels = sorted(held, key=lambda level: (float(level) if by_value else 0, level.casefold(), level))
        return Categories(self.levels, codes).recoded(levels, {level: code for code, level in enumerate(levels)})

    def recoded(self, levels: list[str], code_of: dict[str, int]) -> "Categories":
        """In terms of other levels. A level that `code_of` lacks becomes −1."""
        return Categories(
            levels, np.array([*(code_of.get(level, -1) for level in self.levels), -1], np.int32)[self.codes]
        )


Values = np.ndarray | Categories


def is_missing(values: Values) -> np.ndarray:
    return values.codes < 0 if isinstance(values, Categories) else np.isnan(values)


def release_memory() -> None:
    pa.default_memory_pool().release_unused()


def _is_numeric(column: Any) -> bool:
    return pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_decimal(column.type)


def _words(table: Table, name: str, missing: list[str]) -> Any:
    """The column as trimmed text, null where it holds a missing marker."""
    try:
        text = pc.utf8_trim_whitespace(table.columns[name].cast(pa.large_string()))
    except pa.ArrowException as error:
        raise ValueError(
            f"column {name!r} holds {table.columns[name].type} values; leave it out with --drop"
        ) from error
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(missing, text.type)), None, text)


def _matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def to_numpy(column: Any, out: np.ndarray, missing: float) -> np.ndarray:
    """Through DLPack: pyarrow's own conversion loads pandas, which takes longer than the copy."""
    if column.null_count:
        column = column.fill_null(missing)
    return np.concatenate([out[:0], *map(np.from_dlpack, column.chunks)], out=out)


def looks_numeric(table: Table, name: str) -> bool:
    if _is_numeric(table.columns[name]):
        return True
    some = _words(table, name, cells.MISSING_NUMBER).drop_null()[:10_000]
    return (pc.mean(_matches(some, f"{cells.ANY_NUMBER}|{cells.AMOUNT}")).as_py() or 0) >= 0.5


def numbers(table: Table, name: str, advice: str = "", out: np.ndarray | None = None) -> np.ndarray:
    """float64, NaN where missing. Any other cell that is no finite number is an error."""
    column = table.columns[name]
    if not _is_numeric(column):
        column = _standard_spelling(_words(table, name, cells.MISSING_NUMBER), name, table.decimal, advice)
    values = to_numpy(column.cast(pa.float64(), safe=False), np.empty(table.rows) if out is None else out, np.nan)
    if np.isinf(values).any():
        row = int(np.isinf(values).argmax())
        raise ValueError(f"column {name!r} holds {values[row]} in row {row + 1}, which is not a finite number")
    return values


def _standard_spelling(text: Any, name: str, decimal: str | None, advice: str) -> Any:
    if decimal != ",":
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    fitting = {mark: _matches(text, pattern) for mark, pattern in cells.NUMBER.items()}
    marks = [mark for mark, fits in fitting.items() if pc.all(fits, min_count=0).as_py()]
    if not marks:
        row = pc.index(max(fitting.values(), key=lambda fits: pc.sum(fits).as_py()), False).as_py()
        raise ValueError(f"column {name!r} should hold numbers, but row {row + 1} has {text[row].as_py()!r}{advice}")
    mark = decimal if decimal in marks else marks[0]
    if len(marks) == 2 and decimal is None and (row := pc.index(pc.match_substring(text, ","), True).as_py()) >= 0:
        raise ValueError(
            f"column {name!r} has {text[row].as_py()!r} in row {row + 1}, where the comma could mark decimals "
            "or thousands; save the file with decimal points and no grouping"
        )
    text = pc.replace_substring_regex(text, f"[{cells.GROUP_MARKS[mark]}]", "")
    return pc.replace_substring(pc.replace_substring(text, mark, "."), "−", "-")


def categories(table: Table, name: str, by_value: bool) -> Categories:
    """With `by_value` the cells must be numbers, and 1, 1.0 and 01 are one level."""
    if by_value:
        return of_numbers(numbers(table, name))
    encoded = _words(table, name, cells.MISSING).combine_chunks().dictionary_encode()
    return Categories(
        encoded.dictionary.to_pylist(),
        to_numpy(pa.chunked_array([encoded.indices]), np.empty(table.rows, np.int32), -1),
    )


def of_numbers(values: np.ndarray) -> Categories:
    distinct = np.unique(values[~np.isnan(values)])
    codes = np.where(np.isnan(values), -1, np.searchsorted(distinct, values))
    return Categories([cells.number_text(value) for value in distinct], codes)


def only_numbers(table: Table, name: str) -> bool:
    column = table.columns[name]
    return _is_numeric(column) or pc.all(_matches(_words(table, name, cells.MISSING_NUMBER), cells.ANY_NUMBER)).as_py()

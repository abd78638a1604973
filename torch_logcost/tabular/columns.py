"""Reads one column of a table as numbers or as categories. Text is judged once for each different cell."""

import contextlib
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import cells
from .schema import Column
from .table import Table
from .values import Categories, Stored

FEW_LEVELS = 20
BOOLEANS = ["false", "true"]


def to_numpy(column: Any, out: np.ndarray, missing: float) -> np.ndarray:
    """Through DLPack: pyarrow's own conversion loads pandas, which takes longer than the copy."""
    if column.null_count:
        column = pc.fill_null(column, missing)
    return np.concatenate([out[:0], *map(np.from_dlpack, getattr(column, "chunks", [column]))], out=out)


def _flags(column: Any) -> np.ndarray:
    return to_numpy(column.cast(pa.int8()), np.empty(len(column), np.int8), 0).view(bool)


def _matches(text: Any, pattern: str) -> np.ndarray:
    return _flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


class Cells:
    """One column. Messages count rows from `first_row`."""

    def __init__(self, table: Table, name: str, first_row: int = 1) -> None:
        self.name, self._table, self._column, self._first_row = name, table, table.columns[name], first_row
        self.is_sparse = isinstance(self._column, Stored)
        kind = pa.from_numpy_dtype(self._column.values.dtype) if self.is_sparse else self._column.type
        self.is_declared_category = pa.types.is_dictionary(kind)
        self.kind = kind.value_type if self.is_declared_category else kind
        self.is_boolean = pa.types.is_boolean(self.kind)
        self.holds_numbers = pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)
        self._markers = [marker.strip().lower() for marker in table.missing or []]

    @cached_property
    def _distinct(self) -> tuple[Any, np.ndarray]:
        """The different cells as trimmed text, and each row's index among them, which is −1 for a null."""
        try:
            column = pa.chunked_array([self._column.dense()]) if self.is_sparse else self._column
            encoded = column.dictionary_encode().unify_dictionaries()
            text = encoded.chunk(0).dictionary if encoded.num_chunks else pa.array([], pa.string())
            if pa.types.is_floating(text.type):
                text = pa.array(
                    [cells.number_text(x) if x is not None and x == x else "" for x in text.to_pylist()], pa.string()
                )
            text = pc.utf8_trim_whitespace(text.cast(pa.large_string()))
        except pa.ArrowException as error:
            raise ValueError(f"column {self.name!r} holds {self.kind} values; leave it out") from error
        indices = pa.chunked_array([chunk.indices for chunk in encoded.chunks], encoded.type.index_type).cast(
            pa.int32()
        )
        return pc.fill_null(text, "") if text.null_count else text, to_numpy(
            indices, np.empty(len(column), np.int32), -1
        )

    def _among(self, markers: list[str]) -> np.ndarray:
        return _matches(pc.utf8_lower(self._distinct[0]), "|".join(map(re.escape, markers)))

    def _row_of(self, marked: np.ndarray) -> tuple[int, str]:
        """The first row that holds one of the marked cells, and that cell."""
        text, codes = self._distinct
        row = int(np.append(marked, False)[codes].argmax())
        return row + self._first_row, text[int(codes[row])].as_py()

    def looks_numeric(self) -> bool:
        if self.holds_numbers or self.is_boolean or (self.is_declared_category and self._table.separator is None):
            return self.holds_numbers
        text, codes = self._distinct
        counts = np.bincount(codes + 1, minlength=len(text) + 1)[1:] * ~self._among(
            cells.MISSING_NUMBER + self._markers
        )
        is_number = _matches(text, f"{cells.ANY_NUMBER}|{cells.AMOUNT}")
        others = (counts > 0) & ~is_number
        if others.any() and _matches(text, r".*\d.*")[others].any():
            are_bands = len(text) <= FEW_LEVELS and (counts > 1)[others].all()  # such as 0, 1, 2 and 3+
            are_codes = others.sum() > max(FEW_LEVELS, len(text) / 10) and _matches(text, r"[\pL\d]+")[others].all()
            if are_bands or are_codes:
                return False
        return bool(0 < counts.sum() <= 2 * counts[is_number].sum())

    def as_text(self) -> Categories:
        """Every cell as it stands."""
        return Categories(self._distinct[0].to_pylist(), self._distinct[1])

    def categories(self, known: Collection[str] = ()) -> Categories:
        """`known` levels are levels, even if they look like missing markers."""
        defaults = [""] if self._table.has_nulls or self._table.missing is not None else cells.MISSING
        markers, spelled = {*defaults, *self._markers}, self.as_text()
        if not self._table.has_nulls and all(not cells.is_word(cell) for cell in spelled.levels):
            markers |= set(cells.MISSING_NUMBER) if any(map(cells.is_number, spelled.levels)) else set()
        kept = {cell: cells.level_text(cell) for cell in spelled.levels if cell.lower() not in markers or cell in known}
        levels = list(dict.fromkeys(kept.values()))
        code_of = {level: code for code, level in enumerate(levels)}
        return spelled.recoded(levels, {cell: code_of[level] for cell, level in kept.items()})

    def numbers(
        self, known: Column | None = None, out: np.ndarray | None = None, advice: str = ""
    ) -> tuple[Any, Column]:
        """float64 with NaN where missing, and how they are spelled. `known` is how a model's were."""
        table = self._table
        spelling = Column(self.name, None, table.decimal, False if table.separator else None)
        if self.is_sparse:
            self._refuse_infinite(self._column.values, self._column.rows)
            return self._column, spelling
        values = np.empty(len(self._column)) if out is None else out
        if self.holds_numbers or self.is_boolean:
            to_numpy(self._column.cast(pa.float64(), safe=False), values, np.nan)
        else:
            parsed, spelling = self._parse(known, advice)
            np.take(np.append(parsed, np.nan), self._distinct[1], out=values, mode="wrap")
        if coded := [float(marker) for marker in self._markers if cells.is_plain_number(marker)]:
            values[np.isin(values, coded)] = np.nan
        self._refuse_infinite(values)
        if (
            known
            and None not in (known.percent, spelling.percent)
            and known.percent != spelling.percent
            and np.nan_to_num(values).any()
        ):
            had, has = ("with", "without") if known.percent else ("without", "with")
            raise ValueError(f"column {self.name!r} was trained {had} % signs, but is here {has} them; spell it alike")
        return values, spelling

    def _refuse_infinite(self, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        if (infinite := np.isinf(values)).any():
            place = int(infinite.argmax())
            row = (place if rows is None else rows[place]) + self._first_row
            raise ValueError(f"column {self.name!r} holds {values[place]} in row {row}, which is not a finite number")

    def _parse(self, known: Column | None, advice: str) -> tuple[np.ndarray, Column]:
        """The value of each different cell."""
        text, is_absent = self._distinct[0], self._among(cells.MISSING_NUMBER + self._markers)
        is_percent, is_truth = _matches(text, ".*%"), self._among(BOOLEANS) & (known is not None)
        bare = pc.replace_substring_regex(text, cells.PERCENT, "") if is_percent.any() else text
        if (is_skipped := is_absent | is_truth).any():
            bare = pc.if_else(pa.array(is_skipped), "0", bare)
        mark = self._decimal_mark(bare, known, advice)
        parsed = None
        if mark != ",":
            with contextlib.suppress(pa.ArrowInvalid):
                parsed = bare.cast(pa.float64())
        if parsed is None:
            bare = pc.replace_substring_regex(bare, f"[{cells.GROUP_MARKS[mark or '.']}]", "")
            parsed = pc.replace_substring(pc.replace_substring(bare, ",", "."), "−", "-").cast(pa.float64())
        values = to_numpy(parsed, np.empty(len(text)), np.nan)
        if is_percent.any() and (is_bare := ~is_percent & (values != 0)).any():
            row, cell = self._row_of(is_bare)
            raise ValueError(f"column {self.name!r} holds percentages, but row {row} has {cell!r} with no % sign")
        values[is_percent] /= 100
        values[is_absent], values[is_truth] = np.nan, self._among(["true"])[is_truth]
        return values, Column(self.name, None, mark, bool(is_percent.any()))

    def _decimal_mark(self, text: Any, known: Column | None, advice: str) -> str | None:
        """One for the whole column. Where the cells leave it open and it matters, this raises rather than guess."""
        table = self._table
        fits = {mark: _matches(text, pattern) for mark, pattern in cells.NUMBER.items()}
        allowed = [table.decimal] if table.is_decimal_given and table.decimal else list(fits)
        if not (marks := [mark for mark in allowed if fits[mark].all()]):
            row, cell = self._row_of(~max((fits[mark] for mark in allowed), key=np.count_nonzero))
            raise ValueError(f"column {self.name!r} should hold numbers, but row {row} has {cell!r}{advice}")
        either_way = fits["."] & fits[","] & _matches(text, r".*[.,]\d\d\d.*")
        trained = None if known is None or table.is_decimal_given else known.decimal
        if trained in marks:
            return trained
        if not (trained and either_way.any()):
            if table.decimal in marks or len(marks) == 1:
                return table.decimal if table.decimal in marks else marks[0]
            # Only semicolons, or short whole numbers beside it, suggest that a point groups thousands.
            may_group = table.separator == ";" or (
                table.separator not in (None, ",") and _matches(text, r"-?\d\d\d").any()
            )
            if not (either_way & (may_group | _matches(text, ".*,.*"))).any():
                return "." if either_way.any() or table.separator == "," else None
        row, cell = self._row_of(either_way)
        remedy = "say which with --decimal" if self._first_row else "convert the column to numbers"
        raise ValueError(
            f"column {self.name!r} has {cell!r} in row {row}, where the {'comma' if ',' in cell else 'point'} "
            f"could mark decimals or thousands; {remedy}"
        )

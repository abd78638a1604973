"""Parses a text table with Arrow, and sees to it that no row is lost."""

import contextlib
import io
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .._text import counted
from .cells import MISSING_NUMBER, is_word
from .dialect import SPACES, Dialect, sniff, spaces_to_tabs
from .source import MAX_LINE, Source
from .table import Table, check_width

BLOCK_BYTES = 2**19
_NULL_NUMBERS = sorted({spell(marker) for marker in MISSING_NUMBER for spell in (str, str.upper, str.title)})


class TextOptions(NamedTuple):
    """What the user says of a text table. None leaves it to be guessed."""

    separator: str | None = None
    header: bool | None = None
    decimal: str | None = None
    missing: list[str] | None = None
    as_text: Collection[str] = ()  # columns that keep their spelling, though they may look like numbers
    names: Collection[str] = ()  # that a header would hold
    is_unnamed: bool = False  # in training, so that only a row of names above numbers is a header
    trained_decimal: str | None = None


def read_delimited(source: Source, head: str, options: TextOptions) -> Table:
    dialect = sniff(head, options.separator, options.header, options.names, options.is_unnamed)
    separator, decimal = dialect.separator, options.decimal or dialect.decimal
    check_width(len(dialect.numeric))
    if separator == SPACES:
        source, dialect = Source(spaces_to_tabs(source.read().decode()).encode()), dialect._replace(separator="\t")
    names = dialect.header or [""] * len(dialect.numeric)
    spelled = {name.casefold() for name in options.as_text}
    # Until the mark is settled, only whole numbers can be left to Arrow.
    mark = options.decimal or options.trained_decimal or decimal or ("." if separator == "," else None)
    number = pa.float64() if mark else pa.int64()
    kinds = [
        number if numeric and not (name.casefold() in spelled if name else spelled) else pa.string()
        for name, numeric in zip(names, dialect.numeric, strict=True)
    ]
    columns = None
    with contextlib.suppress(pa.ArrowInvalid):
        columns = _parse(source, dialect, kinds, mark or ".", None)
    # Where a cell or a row is unusual, read it all as text, and let `Cells` judge.
    if is_unusual := columns is None or _blank_rows(columns) is not None:
        columns = _parse_carefully(source, dialect)
    assert columns is not None
    _refuse_swallowed_rows(source, dialect, columns)
    table = Table.of(
        names,
        [
            column if name or _blank_rows([column], every=True) is None else pa.nulls(len(column))
            for name, column in zip(names, columns, strict=True)
        ],
        has_header=dialect.header is not None,
        notes=[f"Skipped {counted(dialect.titles, 'line')} above the table."] * bool(dialect.titles),
        separator=separator,
        decimal=decimal or ("." if separator == "," and not is_unusual else None),
        is_decimal_given=options.decimal is not None,
        has_nulls=False,
    )
    if is_unusual and (blank := _blank_rows(columns)) is not None:
        table.empty_rows = blank
    return table


def _blank_rows(columns: list[Any], every: bool = False) -> np.ndarray | None:
    """The rows that hold nothing; None unless there are some, or with `every`, unless all are."""

    def is_blank(column: Any) -> Any:
        return pc.match_substring_regex(column, r"^\s*$") if column.type == pa.string() else column.is_null()

    if any(column.type != pa.string() and not column.null_count for column in columns):
        return None
    blank = is_blank(columns[0])
    for column in columns[1:]:
        blank = pc.and_(blank, is_blank(column)) if pc.any(blank).as_py() else blank
    return blank.to_numpy() if (pc.all if every else pc.any)(blank).as_py() else None


def _parse(source: Source, dialect: Dialect, kinds: list[Any], decimal: str, on_odd_row: Any) -> list[Any]:
    keys = [str(position) for position in range(len(kinds))]
    # Small blocks stay in cache, and are a fifth faster. A row must fit in one, as any does on the careful reading.
    block = MAX_LINE if on_odd_row else min(MAX_LINE, max(BLOCK_BYTES, 2**11 * len(keys)))
    reading = pyarrow.csv.ReadOptions(
        use_threads=on_odd_row is None, block_size=block, skip_rows=dialect.skipped_lines, column_names=keys
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        newlines_in_values=pa.string() in kinds,
        ignore_empty_lines=len(keys) > 1,
        invalid_row_handler=on_odd_row,
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types=dict(zip(keys, kinds, strict=True)), null_values=_NULL_NUMBERS, decimal_point=decimal
    )
    with source.for_arrow() as stream:
        return pyarrow.csv.read_csv(stream, reading, parsing, converting).columns


def _parse_carefully(source: Source, dialect: Dialect) -> list[Any]:
    problems = []

    def on_odd_row(row: Any) -> str:
        if not row.text.replace(dialect.separator, "").strip():
            return "skip"
        first, *rest = row.text.splitlines()
        cause = f"has {counted(row.actual_columns, 'cell')} where the others have {row.expected_columns}"
        problems.append(f"line {_line_of(source, first, whole=True)} {_OPEN_QUOTE if rest else cause}: {first[:80]!r}")
        return "error"

    try:
        return _parse(source, dialect, [pa.string()] * len(dialect.numeric), ".", on_odd_row)
    except pa.ArrowInvalid as error:
        known = {"Empty CSV": "it has no rows", "straddl": "a quote is never closed, or a row is over 4 MB long"}
        raise ValueError(
            next(iter(problems + [cause for sign, cause in known.items() if sign in str(error)]), error)
        ) from error


_OPEN_QUOTE = "opens a quote that runs on into the rows below; close it or remove it"


def _line_of(source: Source, text: str, whole: bool = False) -> int:
    """The first line that is this text, or ends with it."""
    with io.TextIOWrapper(source.open(), "utf-8") as lines:
        matches = (line.rstrip("\n") == text if whole else line.rstrip("\n").endswith(text) for line in lines)
        return next((number for number, is_match in enumerate(matches, 1) if is_match), 0)


def _refuse_swallowed_rows(source: Source, dialect: Dialect, columns: list[Any]) -> None:
    """A stray quote makes one cell of the rows below it. Text that merely has line breaks does not look like rows."""
    width = len(columns)
    for position, column in enumerate(columns):
        if column.type != pa.string():
            continue
        for cell in column.filter(pc.match_substring_regex(column, r"[\r\n]"))[:1000].to_pylist():
            first, second, *rest = [line.split(dialect.separator) for line in re.split(r"[\r\n]+", cell)]
            others = [*enumerate(first[1:], position + 1), *enumerate(second[:position])]
            is_row = len(first) == width - position and len(second) > position and bool(others)
            are_rows = len(rest) > 1 and len(second) == len(rest[0]) == width
            if is_row and (
                are_rows or all(_suits(text.strip(' "'), columns[at], dialect.numeric[at]) for at, text in others)
            ):
                line = _line_of(source, '"' + dialect.separator.join(first))
                raise ValueError(f"line {line} {_OPEN_QUOTE}: {dialect.separator.join(first)[:80]!r}")


def _suits(cell: str, column: Any, is_numeric: bool) -> bool:
    """Whether the cell could be one of this column's."""
    if is_numeric:
        return not is_word(cell)
    return 2 * pc.count_distinct(column).as_py() > len(column) or pc.any(pc.equal(column, cell)).as_py()

"""Finds, from the first lines of a text table, its separator, header and decimal mark."""

import csv
import io
import itertools
import re
from collections import Counter
from typing import NamedTuple

from .cells import NUMBER, is_number, is_word

SEPARATORS = "\t;,|"
HEAD_ROWS = 200


class Layout(NamedTuple):
    separator: str
    skipped_lines: int
    header: list[str] | None
    numeric: list[bool]
    decimal: str | None  # None where the first lines do not settle it


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    next_line: int


def _split(text: str, separator: str) -> list[_Row]:
    reader, rows, line = csv.reader(io.StringIO(text, newline=""), delimiter=separator), [], 0
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(_Row(cells, line, reader.line_num))
        line = reader.line_num
        if len(rows) == HEAD_ROWS:
            break
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The most common count of cells, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda pair: pair[::-1], default=(0, 0))


def _regularity(text: str, separator: str) -> int:
    try:
        width, count = _usual_width(_split(text, separator))
    except csv.Error:  # a quote that opens only under this separator
        return -1
    return count if width > 1 else 0


def sniff(text: str) -> Layout:
    separator = max(SEPARATORS, key=lambda candidate: _regularity(text, candidate))
    rows = _split(text, separator)
    width = _usual_width(rows)[0]
    titles = list(itertools.takewhile(lambda row: _is_title(row.cells, width), rows))
    if len(titles) == len(rows):
        raise ValueError("it holds no table")
    first, body = rows[len(titles)], [row.cells for row in rows[len(titles) + 1 :] if len(row.cells) == width]
    columns = list(zip(*body, strict=True)) or [()] * width
    numeric = [sum(map(is_number, cells)) > sum(map(is_word, cells)) for cells in columns]
    decimal = _decimal_mark({cell for cells in [first.cells, *body] for cell in cells})
    if len(first.cells) == width and _is_header(first.cells, columns, numeric):
        return Layout(separator, first.next_line, first.cells, numeric, decimal)
    if titles and (named := sum(map(bool, titles[-1].cells))) > max(1, width // 2):
        raise ValueError(f"line {titles[-1].next_line} names {named} columns, but the rows below it have {width}")
    return Layout(separator, first.first_line, None, numeric, decimal)


def _is_title(cells: list[str], width: int) -> bool:
    """A line of words that does not span the table, even if a spreadsheet has padded it."""
    filled = [cell for cell in cells if cell]
    if len(cells) != width:
        return is_word(filled[0])
    mostly_empty = len(filled) <= width / 2 and all(map(is_word, filled))
    return mostly_empty or filled[0].startswith("# ")


def _is_header(cells: list[str], columns: list[tuple[str, ...]], numeric: list[bool]) -> bool:
    above_numbers = [cell for cell, is_numeric in zip(cells, numeric, strict=True) if is_numeric]
    repeated = sum(
        cell in below for cell, below, is_numeric in zip(cells, columns, numeric, strict=True) if not is_numeric
    )
    if not above_numbers:
        return repeated + sum(map(is_number, cells)) < len(cells) / 2
    words, numbers = sum(map(is_word, above_numbers)), [cell for cell in above_numbers if is_number(cell)]
    if not all(map(str.isdecimal, numbers)):
        return words >= len(numbers)
    # Columns may be named by number: 0, 1, 2 from pandas, or years.
    counts = [int(cell) for cell in numbers]
    is_rising = all(a < b for a, b in itertools.pairwise(counts))
    if words:
        return is_rising or words >= len(numbers)
    from_zero = len(counts) > 2 and counts == list(range(len(counts)))
    are_years = len(counts) > 1 and is_rising and counts[0] >= 1900 and counts[-1] <= 2100 and not all(numeric)
    return (from_zero or are_years) and not repeated


def _decimal_mark(cells: set[str]) -> str | None:
    """The mark under which alone some of the cells are numbers."""
    readable = {mark: {cell for cell in cells if re.fullmatch(pattern, cell)} for mark, pattern in NUMBER.items()}
    points, commas = len(readable["."] - readable[","]), len(readable[","] - readable["."])
    return None if points == commas else "." if points > commas else ","

"""Finds, from the first lines of a text table, its separator, header and decimal mark."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from .cells import NUMBER, is_number, is_word

SEPARATORS = "\t;,|"
SPACES = " "  # stands for any run of spaces and tabs
HEAD_ROWS = 200
REGULAR = 0.6  # of the first rows must have one width
_QUOTED = re.compile(r'((?<![^\s])"(?:[^"\\]|\\.|"")*"(?![^\s]))', re.DOTALL)


class Dialect(NamedTuple):
    separator: str
    skipped_lines: int
    header: list[str] | None
    numeric: list[bool]
    decimal: str | None  # None where the first lines do not settle it
    titles: int  # lines with text above the table


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    next_line: int


def spaces_to_tabs(text: str) -> str:
    """Columns that spaces separate or align, as TSV. R escapes a quote with a backslash."""
    parts = _QUOTED.split(text)
    outside = re.sub(r"[ \t]+", "\t", "\0".join(parts[::2]))
    parts[::2] = re.sub(r"(?<![^\r\n])\t|\t(?![^\r\n])", "", outside).split("\0")
    parts[1::2] = [part.replace('\\"', '""') for part in parts[1::2]]
    return "".join(parts)


def _split(text: str, separator: str) -> list[_Row]:
    if separator == SPACES:
        text, separator = spaces_to_tabs(text), "\t"
    reader, rows, line = csv.reader(io.StringIO(text, newline=""), delimiter=separator), [], 0
    try:
        for cells in itertools.islice(reader, 50 * HEAD_ROWS):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Row(cells, line, reader.line_num))
            line = reader.line_num
            if len(rows) == HEAD_ROWS:
                break
    except csv.Error:  # a quote that never closes; the reader will name its line
        pass
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The most common count of cells, and how many rows have it."""
    return max(Counter(len(row.cells) for row in rows).items(), key=lambda pair: pair[::-1], default=(0, 0))


def _columns(rows: list[_Row], width: int) -> list[tuple[str, ...]]:
    return list(zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)) or [()] * width


def _numeric(columns: list[tuple[str, ...]]) -> list[bool]:
    return [sum(map(is_number, cells)) > sum(map(is_word, cells)) for cells in columns]


def _guess_separator(text: str) -> tuple[str, list[_Row]]:
    """Spaces turn up in any table, so they count only where no other separator makes as much sense of it."""

    def regularity(rows: list[_Row]) -> int:
        width, count = _usual_width(rows)
        return count if width > 1 else 0

    def sense(rows: list[_Row]) -> int:
        columns = _columns(rows[-20:], _usual_width(rows)[0])
        return sum(_numeric(columns)) - sum(all('"' in cell for cell in cells) for cells in columns)

    splits = {separator: _split(text, separator) for separator in SEPARATORS if separator in text}
    best = max(splits.items(), key=lambda split: regularity(split[1]), default=None)
    best = best if best and regularity(best[1]) else (",", splits.get(",") or _split(text, ","))
    is_regular = regularity(best[1]) >= REGULAR * len(best[1])
    if " " not in text or (is_regular and sense(best[1]) > (best[0] == ",")):  # a decimal comma leaves one number
        return best
    spaced = _split(text, SPACES)
    if not regularity(spaced) >= REGULAR * len(spaced) > 0:
        return best
    if not regularity(best[1]):  # or else it is one column of phrases
        is_spaced = len(spaced[0].cells) > 1 or sense(spaced) > 0
    else:
        is_spaced = sense(spaced) > sense(best[1]) or (not is_regular and regularity(spaced) > 2 * regularity(best[1]))
    return (SPACES, spaced) if is_spaced else best


def sniff(
    text: str,
    separator: str | None = None,
    header: bool | None = None,
    names: Collection[str] = (),
    is_unnamed: bool = False,
) -> Dialect:
    """A row that holds all the `names` is the header. If the table `is_unnamed`, words above words are not."""
    separator, rows = _guess_separator(text) if separator is None else (separator, _split(text, separator))
    if not rows:
        raise ValueError("it holds no table")
    width = _usual_width(rows)[0]
    wanted = {name.casefold() for name in names}
    named = (at for at, row in enumerate(rows) if wanted and wanted <= {cell.casefold() for cell in row.cells})
    at = next(named, None)
    start, has_header = (at, True) if at is not None else _find_start(rows, width, header)
    if is_unnamed and has_header and at is None and header is None and not _is_plainly_header(rows[start:], width):
        start, has_header = _find_start(rows, width, header=False)
    if separator == SPACES and header is None:
        _refuse_misaligned(text, rows, start, has_header)
    first, body = rows[start], rows[start + has_header :]
    if not any(len(row.cells) == width for row in body):
        width = _usual_width(body)[0] or len(first.cells)
    columns = _columns(body, width)
    decimal = _decimal_mark({cell.rstrip("% ") for cells in columns for cell in cells})
    if not has_header:
        return Dialect(separator, first.first_line if start else 0, None, _numeric(columns), decimal, start)
    if (fitted := _fit_header(_uncommented(first.cells, width), columns)) is None:
        raise ValueError(
            f"line {first.next_line} names {sum(map(bool, first.cells))} columns, but the rows below it have {width}"
        )
    return Dialect(separator, first.next_line, fitted, _numeric(columns), decimal, start)


def _is_plainly_header(rows: list[_Row], width: int) -> bool:
    """All words, or pandas' 0, 1, 2, above some numbers."""
    names = [cell for cell in rows[0].cells if cell]
    are_names = all(re.match(r"[^\W\d]|#", name) for name in names) or names == list(map(str, range(len(names))))
    return are_names and any(_numeric(_columns(rows[1:], width)))


def _refuse_misaligned(text: str, rows: list[_Row], start: int, has_header: bool) -> None:
    """Spaces inside names, or a second header line, would silently put names on the wrong columns."""
    width, lines = _usual_width(rows)[0], re.split(r"\r\n?|\n", text)
    if has_header and len(rows[start].cells) == width and start + 1 < len(rows):
        header, first = (lines[row.first_line] for row in rows[start : start + 2])
        is_misaligned = len(header) - len(header.lstrip(" ")) > len(first.split()[0]) and not first.startswith(" ")
    else:
        is_misaligned = not has_header and start > 1 and len(rows[start - 2].cells) == width - 1 > 1
    if is_misaligned:
        raise ValueError(
            "its header does not line up with its columns; quote names that hold spaces, or save it as CSV"
        )


def _uncommented(cells: list[str], width: int) -> list[str]:
    """NumPy writes "# " before a header. "# of" is a name."""
    return cells[1:] if cells[0] == "#" and len(cells) > width else [re.sub(r"^# (?!of )", "", cells[0]), *cells[1:]]


def _find_start(rows: list[_Row], width: int, header: bool | None) -> tuple[int, bool]:
    """The first row of the table, and whether it is a header."""
    used = max(1, sum(map(any, _columns(rows[len(rows) // 2 :], width))))  # a spreadsheet pads with empty columns
    start = next((at for at, row in enumerate(rows) if not _is_title(row.cells, width, used)), len(rows) - 1)
    first, columns = rows[start].cells, _columns(rows[start + 1 :], width)
    numeric = _numeric(columns if start + 1 < len(rows) else _columns(rows[start:], width))

    def names_numbers(cells: list[str]) -> bool:
        return any(map(is_word, itertools.compress(cells, numeric)))

    if header is not False:
        if start and not names_numbers(first) and _is_odd_header(rows[start - 1].cells, rows[start:], width, used):
            return start - 1, True
        if header or (len(first) == width and _is_header(first, columns, numeric)):
            return start, True
    # With no header, a row with many values missing is still a row.
    while (
        start
        and len(above := rows[start - 1].cells) == width
        and not (names_numbers(above) or above[0].startswith("# "))
    ):
        start -= 1
    return start, False


def _is_odd_header(cells: list[str], below: list[_Row], width: int, used: int) -> bool:
    """Whether what passed for a title is a header: of another width, or mostly blank above columns of row names."""
    columns, named = _columns(below, width), sum(map(bool, cells))
    numeric = _numeric(columns)
    if cells[0].startswith("#") and len(cells) == width + (cells[0] == "#") and named > used / 2:
        return True
    if len(cells) == width:
        return named > 1 and bool(cells[-1]) and not cells[0] and _is_header(cells, columns, numeric)
    if named <= max(1, used // 2):
        return False
    return _fit_header(cells, columns) is not None or not _is_header(
        below[0].cells, _columns(below[1:], width), numeric
    )


def _is_title(cells: list[str], width: int, used: int) -> bool:
    """A line of words that does not span the table, even if a spreadsheet has padded it."""
    filled = [cell for cell in cells if cell]
    if len(cells) != width:
        return is_word(filled[0]) or (not cells[0] and not cells[-1])
    mostly_empty = len(filled) <= used / 2 and is_word(filled[0])
    return mostly_empty or filled[0].startswith("# ")


def _fit_header(cells: list[str], columns: list[tuple[str, ...]]) -> list[str] | None:
    """One name for each column, where the line has separators to spare, or R's row names have none."""
    width = len(columns)
    if not any(cells[width:]) and not any(map(any, columns[len(cells) :])):
        return (cells + [""] * width)[:width]
    names = columns[0]
    are_row_names = len(set(names)) == len(names) and all(
        re.fullmatch(r"\d+(\.\d)?", name) or not is_number(name) for name in names
    )
    return ["", *cells] if len(cells) == width - 1 and are_row_names else None


def _is_header(cells: list[str], columns: list[tuple[str, ...]], numeric: list[bool]) -> bool:
    above_numbers = [cell for cell in itertools.compress(cells, numeric) if cell]
    above_text = [
        (cell, below)
        for cell, below, is_numeric in zip(cells, columns, numeric, strict=True)
        if cell and not is_numeric
    ]
    repeated = sum(cell in below for cell, below in above_text)
    has_row_names = not cells[0] and all(columns[0]) and all(cells[1:])
    if not above_numbers:
        return repeated + sum(map(is_number, cells)) < len(above_text) / (1 if has_row_names else 2)
    words, numbers = sum(map(is_word, above_numbers)), [cell for cell in above_numbers if is_number(cell)]
    if not all(map(str.isdecimal, numbers)):
        return words >= len(numbers)
    # Columns may be named by number: 0, 1, 2 from pandas, or years.
    counts = [int(cell) for cell in numbers]
    is_rising = all(a < b for a, b in itertools.pairwise(counts))
    if words:
        return is_rising or words >= len(numbers)
    from_zero = len(counts) + has_row_names > 2 and counts == list(range(len(counts)))
    are_years = len(counts) > 1 and is_rising and counts[0] >= 1900 and counts[-1] <= 2100 and not all(numeric)
    return (from_zero or are_years) and not repeated


def _decimal_mark(cells: set[str]) -> str | None:
    """The mark under which alone some of the cells are numbers."""
    readable = {mark: {cell for cell in cells if re.fullmatch(pattern, cell)} for mark, pattern in NUMBER.items()}
    points, commas = len(readable["."] - readable[","]), len(readable[","] - readable["."])
    return None if points == commas else "." if points > commas else ","

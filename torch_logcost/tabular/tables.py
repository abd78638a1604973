"""Reads CSV, TSV, Parquet, .npz and svmlight files into one kind of table."""

import contextlib
import csv
import difflib
import functools
import gzip
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .cells import listing
from .sniff import Layout, sniff

MAX_COLUMNS = 50_000
MAX_SPARSE_COLUMNS = 2**21
HEAD_CHARACTERS = 2**18
MAX_LINE = 2**22
SVMLIGHT_LINE = re.compile(r"^\s*[+-]?[\d.]+([ \t]+(qid|\d+):[-+.\deE]+)+\s*(#.*)?$", re.MULTILINE)


@dataclass
class Table:
    columns: dict[str, Any]  # pyarrow chunked arrays
    empty_rows: np.ndarray  # nothing but separators, as spreadsheets save them
    has_header: bool = True
    decimal: str | None = "."
    sparse: Any = None  # an svmlight file's features, by their own indices

    @property
    def rows(self) -> int:
        return len(self.empty_rows)

    def find(self, name: str) -> str:
        """The column of that name, in any letter case if that is not ambiguous."""
        if name in self.columns:
            return name
        alike = [known for known in self.columns if known.casefold() == name.strip().casefold()]
        if len(alike) == 1:
            return alike[0]
        nearest = alike or difflib.get_close_matches(name, self.columns, cutoff=0.5)
        hint = (
            f"the nearest names are {listing(nearest)}"
            if nearest
            else f"the columns are {listing(list(self.columns), 12)}"
        )
        raise ValueError(
            f"there is no column {name!r}; {'' if self.has_header else 'the file has no header, and '}{hint}"
        )


def read_table(path: Path, as_text: Collection[str] = ()) -> Table:
    """Columns named in `as_text` keep their spelling, though they may look like numbers."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    path.open("rb").close()  # Python's own error names the file and the cause
    try:
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _read_parquet(path)
            case ".npz":
                return _read_npz(path)
            case ".xlsx" | ".xls" | ".ods":
                raise ValueError("it is a spreadsheet; save it as CSV")
        head = _head(path)
        return (
            _read_svmlight(path) if SVMLIGHT_LINE.search(head[: 2**16]) else _read_delimited(path, sniff(head), as_text)
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except (
        ValueError,
        OSError,
        EOFError,
        OverflowError,
        csv.Error,
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
    ) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _open(path: Path, mode: str, **options: Any) -> Any:
    return (gzip.open if _is_gzip(path) else open)(path, mode, **options)


def _head(path: Path) -> str:
    """Whole lines from the start: a few at least, however wide the table."""
    with _open(path, "rt", encoding="utf-8-sig", newline="") as stream:
        lines = [stream.read(HEAD_CHARACTERS), *(stream.readline(MAX_LINE) for _ in range(4))]
    if any(len(line) == MAX_LINE for line in lines):
        raise ValueError(f"a line is longer than the limit of {MAX_LINE:,} characters")
    if "\0" in lines[0]:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8")
    return "".join(lines)


def _check_width(count: int, limit: int = MAX_COLUMNS) -> None:
    if count > limit:
        raise ValueError(f"it has {count:,} columns, and the limit is {limit:,}")


def _table(names: list[str], columns: list[Any], **details: Any) -> Table:
    """Names the unnamed columns by position, and leaves out those that are empty too."""
    named = [
        (name.strip() or f"column{position}", column)
        for position, (name, column) in enumerate(zip(names, columns, strict=True), 1)
        if name.strip() or column.null_count < len(column)
    ]
    if repeated := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise ValueError(f"more than one column is named {listing(repeated)}")
    return Table(dict(named), np.zeros(len(columns[0]) if columns else 0, bool), **details)


def _read_delimited(path: Path, layout: Layout, as_text: Collection[str]) -> Table:
    _check_width(len(layout.numeric))
    names = layout.header or [""] * len(layout.numeric)
    spelled = {name.casefold() for name in as_text}
    guessed = [
        numeric and name.casefold() not in spelled and not (spelled and layout.header is None)
        for name, numeric in zip(names, layout.numeric, strict=True)
    ]
    columns = None
    with contextlib.suppress(pa.ArrowInvalid):
        columns = _parse(path, layout, guessed, None)
    # Where a cell or a row is unusual, read it all as text, and let `columns` judge.
    if is_unusual := columns is None or (all(column.null_count for column in columns) and _blank_rows(columns).any()):
        columns = _parse_carefully(path, layout)
    assert columns is not None
    table = _table(names, columns, has_header=layout.header is not None, decimal=layout.decimal)
    return replace(table, empty_rows=_blank_rows(columns)) if is_unusual else table


def _blank_rows(columns: list[Any]) -> np.ndarray:
    def is_blank(column: Any) -> Any:
        return (
            pc.or_kleene(column.is_null(), pc.utf8_is_space(column)) if column.type == pa.string() else column.is_null()
        )

    return functools.reduce(pc.and_, map(is_blank, columns)).to_numpy()


def _parse(path: Path, layout: Layout, numeric: list[bool], on_odd_row: Any) -> list[Any]:
    keys = [str(position) for position in range(len(numeric))]
    reading = pyarrow.csv.ReadOptions(
        use_threads=on_odd_row is None, block_size=MAX_LINE, skip_rows=layout.skipped_lines, column_names=keys
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        newlines_in_values=not all(numeric),
        ignore_empty_lines=len(keys) > 1,
        invalid_row_handler=on_odd_row,
    )
    converting = pyarrow.csv.ConvertOptions(
        column_types={key: pa.float64() if number else pa.string() for key, number in zip(keys, numeric, strict=True)},
        null_values=["", "NA", "N/A", "NULL", "null"] if on_odd_row is None else [""],
        strings_can_be_null=True,
        decimal_point=layout.decimal or ".",
    )
    with pa.input_stream(str(path), compression="gzip" if _is_gzip(path) else None) as stream:
        return pyarrow.csv.read_csv(stream, reading, parsing, converting).columns


def _parse_carefully(path: Path, layout: Layout) -> list[Any]:
    ragged = []

    def on_odd_row(row: Any) -> str:
        if not row.text.replace(layout.separator, "").strip():
            return "skip"
        ragged.append(
            f"a row has {row.actual_columns} cells where the others have {row.expected_columns}: {row.text[:80]!r}"
        )
        return "error"

    try:
        return _parse(path, layout, [False] * len(layout.numeric), on_odd_row)
    except pa.ArrowInvalid as error:
        known = {"UTF8": "it is not UTF-8 text; save it as CSV UTF-8", "Empty CSV": "it has no rows"}
        raise ValueError(
            next(iter(ragged + [cause for sign, cause in known.items() if sign in str(error)]), error)
        ) from error


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        _check_width(len(file.schema_arrow))
        table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
    return _table(table.column_names, table.columns)


def _read_npz(path: Path) -> Table:
    """Each vector is a column, and a matrix X gives X1, X2 and so on. A vector named y comes last."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a NumPy .npz archive")
    names: list[str] = []
    vectors: list[np.ndarray] = []
    with np.load(path, allow_pickle=False) as archive:
        for name in sorted(archive, key=lambda name: name.lower() == "y"):
            array = archive[name]
            if array.ndim not in (1, 2) or (vectors and len(array) != len(vectors[0])):
                raise ValueError(
                    f"array {name!r} has shape {array.shape}; each must be a vector or matrix with the same rows"
                )
            matrix = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1)
            _check_width(len(names) + matrix.shape[1])
            names += [name] if matrix.shape[1] == 1 else [f"{name}{j + 1}" for j in range(matrix.shape[1])]
            vectors += list(matrix.T)
    return _table(names, [pa.chunked_array([vector]) for vector in vectors])


def _read_svmlight(path: Path) -> Table:
    from sklearn.datasets import load_svmlight_file

    with _open(path, "rb") as stream:
        stream.seek(3 * (stream.read(3) == b"\xef\xbb\xbf"))
        features, labels = load_svmlight_file(stream, zero_based=True)
    _check_width(features.shape[1] - 1, MAX_SPARSE_COLUMNS)
    return _table(["label"], [pa.chunked_array([labels])], sparse=features)

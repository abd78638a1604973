"""Tells a file's format, and reads it into a table."""

import csv
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .cells import PLAIN_NUMBER, number_text
from .delimited import TextOptions, read_delimited
from .source import Source
from .table import Table, check_width

MAX_SPARSE_COLUMNS = 2**21
SVMLIGHT_LINE = re.compile(rf"\s*{PLAIN_NUMBER}((?:[ \t]+(?:qid|\d+):[-+.\deE]+)*)\s*(?:#.*)?")
CLOCK_TIMES = re.compile(r"(?:\s+[012]?\d:[0-5]\d)+")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DAMAGE = (ValueError, OSError, EOFError, OverflowError, csv.Error, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def read_table(path: Path, options: TextOptions) -> Table:
    """The path "-" is standard input."""
    source = Source.at(path)
    try:
        table = _read(source, path.suffix.lower(), options)
    except _DAMAGE as error:
        raise ValueError(f"cannot read {'standard input' if str(path) == '-' else path}: {error}") from error
    table.missing = options.missing
    return table


def _read(source: Source, suffix: str, options: TextOptions) -> Table:
    start, members = source.read(4), []
    if start == b"PK\3\4":
        with source.open() as stream:
            members = zipfile.ZipFile(stream).namelist()
    if suffix in (".parquet", ".pq") or start == b"PAR1":
        return _read_parquet(source)
    if suffix == ".npz" or (members and all(name.endswith(".npy") for name in members)):
        return _read_npz(source, bool(members))
    if suffix in SPREADSHEETS or "xl/workbook.xml" in members:
        return _read_spreadsheet(source, options)
    source = source._replace(is_gzip=suffix == ".gz" or start.startswith(b"\x1f\x8b")).as_utf8()
    head = source.head()
    if options.separator is None and options.header is None and _is_svmlight(head):
        return _read_svmlight(source)
    return read_delimited(source, head, options)


def _is_svmlight(head: str) -> bool:
    lines = [line for line in head[: 2**20].splitlines()[:200] if line.strip() and not line.lstrip().startswith("#")]
    pairs = [match[1] for line in lines if (match := SVMLIGHT_LINE.fullmatch(line)) and match[1]]
    is_header_free = bool(lines) and re.match(rf"\s*{PLAIN_NUMBER}(\s|$)", lines[0]) is not None
    return is_header_free and not all(map(CLOCK_TIMES.fullmatch, pairs))


def _read_svmlight(source: Source) -> Table:
    from sklearn.datasets import load_svmlight_file

    with io.TextIOWrapper(source.open(), "utf-8") as text:  # any line ends
        features, labels = load_svmlight_file(io.BytesIO(text.read().encode()), zero_based=True)
    check_width(features.shape[1] - 1, MAX_SPARSE_COLUMNS)
    return Table.of(["label"], [pa.chunked_array([labels])], sparse=features)


def _read_parquet(source: Source) -> Table:
    import pyarrow.parquet

    with source.for_arrow() as stream, pyarrow.parquet.ParquetFile(stream) as file:
        check_width(len(file.schema_arrow))
        table = file.read()
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return Table.of(table.column_names, table.columns, row_names={name for name in index if isinstance(name, str)})


def _read_npz(source: Source, is_archive: bool) -> Table:
    """Each vector is a column, and a matrix X gives X1, X2 and so on. A vector named y comes last."""
    if not is_archive:
        raise ValueError("it is not a NumPy .npz archive")
    names: list[str] = []
    vectors: list[np.ndarray] = []
    with source.open() as stream, np.load(stream, allow_pickle=False) as archive:
        for name in sorted(archive, key=lambda name: name.lower() == "y"):
            array = archive[name]
            if array.ndim not in (1, 2) or (vectors and len(array) != len(vectors[0])):
                raise ValueError(
                    f"array {name!r} has shape {array.shape}; each must be a vector or matrix with the same rows"
                )
            matrix = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1)
            check_width(len(names) + matrix.shape[1])
            names += [name] if matrix.shape[1] == 1 else [f"{name}{j + 1}" for j in range(matrix.shape[1])]
            vectors += list(matrix.T)
    return Table.of(names, [pa.chunked_array([vector]) for vector in vectors], has_nulls=False)


def _read_spreadsheet(source: Source, options: TextOptions) -> Table:
    """The sheet with the most cells, as if it were saved as CSV."""
    from python_calamine import CalamineError, CalamineWorkbook

    def spelled(cell: Any) -> str:
        if not isinstance(cell, float):
            return str(cell)
        text = number_text(cell)  # a fourth decimal keeps 2.837 from passing for thousands
        return (text + "0" * bool(re.fullmatch(r"-?[1-9]\d?\d?\.\d{3}", text))).replace(".", options.decimal or ".")

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(source.read()))
        sheets = (book.get_sheet_by_name(name) for name in book.sheet_names)
        sheet = max(sheets, key=lambda each: each.height * each.width, default=None)
    except CalamineError as error:
        raise ValueError(f"it is not a spreadsheet that can be read: {error}") from error
    text = io.StringIO()
    csv.writer(text).writerows(map(spelled, row) for row in (sheet.to_python() if sheet else []))
    source = Source(text.getvalue().encode())
    table = read_delimited(source, source.head(), options._replace(separator=",", trained_decimal="."))
    table.separator = None  # its numbers were not spelled by anyone
    if sheet and len(book.sheet_names) > 1:
        table.notes.insert(0, f"Read {sheet.name!r}, the largest of {len(book.sheet_names)} sheets.")
    return table

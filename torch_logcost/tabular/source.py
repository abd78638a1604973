"""The bytes of a file or of standard input, and their text."""

import gzip
import io
import sys
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

HEAD_CHARACTERS = 2**18
MAX_LINE = 2**22
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
FORMATS = "CSV and other delimited text, svmlight, Parquet, .xlsx and .npz"


class Source(NamedTuple):
    """A regular file is read from disk each time, so that it is never held whole."""

    content: Path | bytes
    is_gzip: bool = False

    @classmethod
    def at(cls, path: Path) -> "Source":
        if str(path) == "-":
            return cls(sys.stdin.buffer.read())
        with path.open("rb") as stream:  # Python's own error names the file and the cause
            return cls(path if path.is_file() else stream.read())

    def open(self) -> IO[bytes]:
        if self.is_gzip:
            return gzip.open(self.content if isinstance(self.content, Path) else io.BytesIO(self.content))  # type: ignore[return-value]
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)

    def for_arrow(self) -> Any:
        content = str(self.content) if isinstance(self.content, Path) else pa.py_buffer(self.content)
        return pa.input_stream(content, compression="gzip" if self.is_gzip else None)

    def read(self, size: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def as_utf8(self) -> "Source":
        with self.open() as stream:
            is_ascii = all(chunk.isascii() for chunk in iter(lambda: stream.read(2**20), b""))
        if is_ascii:
            return self
        from charset_normalizer import from_bytes

        decoded = from_bytes(self.read(), cp_isolation=ENCODINGS, threshold=1, preemptive_behaviour=False).best()
        if decoded is None:
            raise ValueError(_BINARY)
        return Source(str(decoded).removeprefix("\ufeff").encode())

    def head(self) -> str:
        """Whole lines from the start: a few at least, however wide the table."""
        with io.TextIOWrapper(self.open(), "utf-8", newline="") as stream:
            lines = [stream.read(HEAD_CHARACTERS), *(stream.readline(MAX_LINE) for _ in range(4))]
        if "\0" in lines[0]:
            raise ValueError(_BINARY)
        if any(len(line) == MAX_LINE for line in lines):
            raise ValueError(f"a line is longer than the limit of {MAX_LINE:,} characters")
        return "".join(lines)


_BINARY = f"it is a binary file in a format that is not read; the formats are {FORMATS}"

"""Keeps compiled kernels on disk, in numba's cache folder, each in one file that carries its own checksum.

numba's own files fail for good once cut short, can crash LLVM if damaged, and watch one source file only.
"""

import contextlib
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, serialize

from ...._files import replacing

_PACKAGE = Path(__file__).parents[3]
_SOURCES = [_PACKAGE / "formula.py", *sorted((_PACKAGE / "kernels").rglob("*.py"))]
_VERSIONS = f"{sys.version} {numba.__version__} {llvmlite.__version__}".encode()
_STAMP = hashlib.sha256(b"".join([_VERSIONS, *(path.read_bytes() for path in _SOURCES)])).digest()


class _Files:
    """What numba's cache asks of its storage. A key holds the signature, the processor and the code."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name

    def _path(self, key: tuple[Any, ...]) -> Path:
        processor = hashlib.sha256(repr((key[1], sys.version)).encode()).hexdigest()[:8]
        return self._folder / f"{self._name}.{processor}.nbc"

    def load(self, key: tuple[Any, ...]) -> Any:
        with contextlib.suppress(OSError):
            content = self._path(key).read_bytes()
            checksum, data = content[: len(_STAMP)], content[len(_STAMP) :]
            if checksum == hashlib.sha256(_STAMP + data).digest():
                return pickle.loads(data)
        return None

    def save(self, key: tuple[Any, ...], compiled: Any) -> None:
        data = serialize.dumps(compiled)
        with contextlib.suppress(OSError), replacing(self._path(key)) as stream:
            stream.write(hashlib.sha256(_STAMP + data).digest() + data)


def cached_cfunc(function: Callable[..., Any], signature: Any) -> Any:
    """`numba.cfunc(signature, cache=True)(function)`, cached under the function's qualified name."""
    compiled: Any = ccallback.CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    with contextlib.suppress(RuntimeError):  # no folder to cache in
        cache = caching.FunctionCache(function)
        cache._cache_file = _Files(cache.cache_path, function.__qualname__)
        compiled._cache = cache
    compiled.compile()
    return compiled

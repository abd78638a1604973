"""Keeps compiled kernels and timed choices on disk, in numba's cache folder, each in a file with a checksum.

numba's own files fail for good once cut short, can crash LLVM if damaged, and watch one source file only.
"""

import contextlib
import hashlib
import math
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, serialize
from numba.core.registry import cpu_target

from ...._files import replacing

_PACKAGE = Path(__file__).parents[3]
_SOURCES = [_PACKAGE / "formula.py", *sorted((_PACKAGE / "kernels").rglob("*.py"))]
_VERSIONS = f"{sys.version} {numba.__version__} {llvmlite.__version__} {numba.config.OPT!r}".encode()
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


class Choice:
    """A yes or no that cannot change a result. Both are timed once on each processor, and the winner is kept."""

    def __init__(self, name: str) -> None:
        self._key, self._files = (None, cpu_target.target_context.codegen().magic_tuple()), None
        with contextlib.suppress(RuntimeError):  # no folder to cache in
            self._files = _Files(caching.FunctionCache(cached_cfunc).cache_path, name.replace(" ", "_"))
        self.value: bool | None = self._files.load(self._key) if self._files else None

    def time(self, run: Callable[[bool], object]) -> None:
        best: dict[bool, float] = {}
        for choice in (False, False, True, False, True):  # the first run may compile
            start = time.perf_counter()
            run(choice)
            best[choice] = min(time.perf_counter() - start, best.get(choice, math.inf))
        self.value = best[True] < best[False]
        if self._files:
            self._files.save(self._key, self.value)

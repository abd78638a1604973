"""Compiles a kernel for its arguments' dtypes and runs it on torch's own thread pool.

A kernel is a function of a task number and its arguments, and gives a float. Tasks depend on the
input's shape alone and their results are added in order, so the thread count changes nothing.
Sharing torch's pool means no second OpenMP runtime, and no threads that fight torch's for the cores.
"""

import ctypes
import hashlib
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from ...._forks import is_forked
from ...._torch_internals import LIBRARY
from ...contract import KernelError
from .cache import cached_cfunc
from .inlining import CALLED
from .memory import pointer_type
from .simd import primitive

_INT, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
_parallel_for = ctypes.CDLL(LIBRARY).torch_parallel_for  # part of torch's stable C interface
_parallel_for.argtypes = [_INT, _INT, _INT, _ADDRESS, ctypes.c_char_p]
_Entry = ctypes.CFUNCTYPE(ctypes.c_double, _INT, _INT, ctypes.c_char_p)

_variants: dict[str, tuple[Any, list[Any]]] = {}
_compiling = threading.Lock()


def _after_fork() -> None:
    """The thread that held the lock is gone."""
    global _compiling
    _compiling = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _flatten(arguments: tuple[Any, ...], kinds: list[Any], words: list[Any]) -> None:
    for argument in arguments:
        if argument is None:
            kinds.append(None)
        elif (kind := type(argument)) is int or kind is float:
            kinds.append(kind)
            words.append(argument)
        elif kind is torch.Tensor or not issubclass(kind, tuple):
            kinds.append(argument.dtype)
            words.append(argument.data_ptr())
        else:
            kinds.append(kind)
            _flatten(argument, kinds, words)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return pointer_type(argument.dtype)
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([_numba_type(field) for field in argument], type(argument))
    return types.none if argument is None else types.float64 if isinstance(argument, float) else types.int64


@primitive
def _run_task(variant: Any, task: Any, packed: Any) -> Any:
    """Calls the variant's kernel with the arguments that `packed` holds, eight bytes each."""
    body, argument_types = _variants[variant.literal_value]

    def emit(builder: Any, _: Any, number: Any, words: Any) -> Any:
        context, positions = builder.numba, iter(range(1, 1000))

        def unpack(kind: Any) -> Any:
            if kind == types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [unpack(field) for field in kind])
            address = cgutils.gep(builder, words, next(positions))
            return builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()))

        function = context.typing_context.resolve_value_type(body)
        signature = function.get_call_type(context.typing_context, (types.int64, *argument_types), {})
        return context.get_function(function, signature)(builder, [number, *map(unpack, argument_types)])

    return types.float64, emit


def _compile(variant: str) -> Any:
    def entry(begin: int, end: int, packed: Any) -> float:
        results, result = packed[0], 0.0
        for task in range(begin, end):
            result = _run_task(variant, task, packed)
            if _is_set(results):
                results[task] = result
        return result

    entry.__qualname__ = variant
    return cached_cfunc(entry, types.float64(types.int64, types.int64, types.CPointer(types.CPointer(types.float64))))


@primitive
def _is_set(pointer: Any) -> Any:
    return types.boolean, cgutils.is_not_null


class Kernel:
    """`kernel(tasks, *arguments)` gives the sum of the tasks' results.

    Arguments are tensors, which arrive as pointers, None, numbers, and named tuples of these.
    """

    def __init__(self, body: Callable[..., float]) -> None:
        self._body = register_jitable(**CALLED)(body)
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, tasks: int, *arguments: Any) -> float:
        kinds: list[Any] = []
        words: list[Any] = []
        _flatten(arguments, kinds, words)
        key = tuple(kinds)
        call, pack, compiled = self._compiled.get(key) or self._specialise(key, arguments, words)
        if tasks <= 1:
            return call(0, tasks, pack(0, *words))
        results = np.empty(tasks)
        packed = pack(results.ctypes.data, *words)
        if is_forked():
            call(0, tasks, packed)
        elif _parallel_for(0, tasks, 1, compiled.address, packed):
            raise RuntimeError("torch's thread pool could not run the kernel")
        with np.errstate(all="ignore"):
            return float(results.sum())

    def _specialise(self, key: tuple[Any, ...], arguments: tuple[Any, ...], words: list[Any]) -> Any:
        variant = f"{self._body.__name__}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        layout = struct.Struct("q" + "".join("d" if isinstance(word, float) else "q" for word in words))
        with _compiling:
            if key not in self._compiled:
                _variants[variant] = self._body, [_numba_type(argument) for argument in arguments]
                try:
                    compiled = _compile(variant)
                except Exception as error:
                    raise KernelError from error
                self._compiled[key] = _Entry(compiled.address), layout.pack, compiled
        return self._compiled[key]


def add_tasks(partial: torch.Tensor, tasks: int) -> torch.Tensor:
    """The sum of the tasks' vectors, which lie end to end. NumPy's order of addition ignores the thread count."""
    if tasks == 1:
        return partial
    rows = partial.numpy().reshape(tasks, len(partial) // tasks)
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.add(rows[0], rows[1], out=rows[0]) if tasks == 2 else rows.sum(0))

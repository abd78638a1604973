"""Hands the one formula to a compiler, with that compiler's primitives in place of torch's."""

from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any


def rebind(
    module: ModuleType,
    compile_function: Callable[[Any], Any],
    constant: Callable[[Any], Any] = lambda value: value,
    **replacements: Any,
) -> SimpleNamespace:
    """A compiled copy of each function in `module`, which sees `replacements` as its globals."""
    scope = vars(module) | replacements
    for name, value in list(scope.items()):
        if name.isupper():
            scope[name] = constant(value)
        elif isinstance(value, FunctionType) and value.__module__ == module.__name__:
            copy = FunctionType(value.__code__, scope, name)
            # Compilers key their caches by name, so copies with other constants need other names.
            copy.__qualname__ = name + replacements.get("variant", "")
            scope[name] = compile_function(copy)
    return SimpleNamespace(**scope)

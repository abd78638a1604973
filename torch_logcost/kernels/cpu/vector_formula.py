"""The formula, compiled for SIMD vectors."""

import operator
from typing import Any

from numba.extending import overload

from ... import formula
from .. import elementary
from ..portable import rebind
from .jit.inlining import INLINED, inline
from .jit.simd import every, exponent_bits, low_bits_as_exponent, where

_PRIMITIVES = {"where": where, "divide": operator.truediv, "divide_near_one": operator.truediv}
_ELEMENTARY = {
    bits: rebind(
        elementary,
        inline,
        variant=str(bits),
        divide_roughly=operator.truediv,
        unrolled=range,
        low_bits_as_exponent=low_bits_as_exponent,
        exponent_bits=exponent_bits,
        **_PRIMITIVES,
        **elementary.constants(bits),
    )
    for bits in (32, 64)
}


def _in_own_precision(name: str) -> Any:
    def function(x: Any) -> Any:
        raise TypeError("only compiled code can call this")

    @overload(function, strict=False, jit_options=INLINED)
    def choose(x: Any) -> Any:
        return getattr(_ELEMENTARY[x.dtype.bitwidth], name)

    return function


exp, log, log1p = map(_in_own_precision, ("exp", "log", "log1p"))
_compiled = rebind(formula, inline, exp=exp, log=log, log1p=log1p, **_PRIMITIVES)
example, focused, hinge, loss, slope = (
    getattr(_compiled, name) for name in ("example", "focused", "hinge", "loss", "slope")
)
chosen_loss, chosen_slope = _compiled.chosen_loss, _compiled.chosen_slope
smaller_odds, unless_masked, _label = _compiled.smaller_odds, _compiled.unless_masked, _compiled.label


@inline
def label(y: Any, weight: Any, slack: float) -> Any:
    """The formula's, which nearly always has nothing to do."""
    return y if every(y - y * y >= 0.0) else _label(y, weight, slack)


@inline
def grow(product: Any, odds: Any) -> Any:
    """(1 + product)·(1 + odds) − 1. Σ log1p(odds) is the log1p of this running value, which keeps small odds exact.

    It at most doubles, so it stays in `log`'s range for 63 steps.
    """
    return product * odds + (product + odds)


@inline
def log_of_grown(product: Any) -> Any:
    return where(product > 1.0, log(product + 1.0), log1p(product))

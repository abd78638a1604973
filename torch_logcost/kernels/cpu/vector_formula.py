"""The formula, compiled for SIMD vectors."""

import operator
from typing import Any

from numba.extending import overload

from ... import formula
from .. import elementary
from ..portable import rebind
from .jit.simd import inline, low_bits_as_exponent, where

_PRIMITIVES = {"where": where, "divide": operator.truediv}
_ELEMENTARY = {
    bits: rebind(
        elementary,
        inline,
        variant=str(bits),
        unrolled=range,
        low_bits_as_exponent=low_bits_as_exponent,
        **_PRIMITIVES,
        **elementary.constants(bits),
    )
    for bits in (32, 64)
}


def _in_own_precision(name: str) -> Any:
    def function(x: Any) -> Any:
        raise TypeError("only compiled code can call this")

    @overload(function, strict=False, jit_options={"forceinline": True})
    def choose(x: Any) -> Any:
        return getattr(_ELEMENTARY[x.dtype.bitwidth], name)

    return function


_compiled = rebind(formula, inline, exp=_in_own_precision("exp"), log1p=_in_own_precision("log1p"), **_PRIMITIVES)
example, loss, slope = _compiled.example, _compiled.loss, _compiled.slope
smaller_odds, unless_masked = _compiled.smaller_odds, _compiled.unless_masked

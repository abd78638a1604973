"""The formula, compiled for Triton's blocks."""

from typing import Any

import triton
import triton.language as tl

from ... import formula
from .. import elementary
from ..portable import rebind

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    """Looked up at each call, because the interpreter replaces it."""
    return tl.where(condition, if_true, if_false)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's `/` is approximate in float32."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _reciprocal(b: tl.tensor) -> tl.tensor:
    """The card's own, which is within an ulp. The interpreter has no assembly, and is given an error as large."""
    if _INTERPRETED:
        inverse = tl.where(b == 1.0, 1.0, (1.0 + 2.0**-23) / b)
    else:
        inverse = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [b], tl.float32, True, 1)
    return inverse


@triton.jit
def _divide_roughly(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * _reciprocal(b) if a.dtype == tl.float32 else a / b


@triton.jit
def _divide_near_one(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With a Newton step: 4 instructions, where `div_rn` takes 12."""
    quotient = _divide_roughly(a, b)
    if a.dtype == tl.float32:
        quotient += (a - b * quotient) * _reciprocal(b)
    return quotient


@triton.jit
def _distance(z: tl.tensor) -> tl.tensor:
    """Free, as a flag on the instruction that reads it."""
    return tl.abs(z)


@triton.jit
def _clipped(y: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(y, 0.0), 1.0)


@triton.jit
def _low_bits_as_exponent(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:  # noqa: SIM108
        bits = x.to(tl.int32, bitcast=True) << 23
    else:
        bits = x.to(tl.int64, bitcast=True) << 52
    return bits.to(x.dtype, bitcast=True)


@triton.jit
def _exponent_bits(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True) >> 23
    else:
        bits = (x.to(tl.int64, bitcast=True) >> 52).to(tl.int32)
    return bits.to(x.dtype)


# Triton evaluates annotations, and takes only its own types there.
_PRIMITIVES: dict[str, Any] = dict.fromkeys(["Any", "Tensor", "MaybeTensor", "MaybeFloat", "Number"], tl.tensor)
_PRIMITIVES |= {"tl": tl, "where": _where, "divide": _divide, "divide_near_one": _divide_near_one}
_single, _double = (
    rebind(
        elementary,
        triton.jit,
        tl.constexpr,
        variant=str(bits),
        divide_roughly=_divide_roughly,
        unrolled=range if _INTERPRETED else tl.static_range,
        low_bits_as_exponent=_low_bits_as_exponent,
        exponent_bits=_exponent_bits,
        **_PRIMITIVES,
        **elementary.constants(bits),
    )
    for bits in (32, 64)
)
_exp32, _exp64, _log1p32, _log1p64 = _single.exp, _double.exp, _single.log1p, _double.log1p
_log32, _log64 = _single.log, _double.log


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return _exp32(x) if x.dtype == tl.float32 else _exp64(x)


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    return _log1p32(x) if x.dtype == tl.float32 else _log1p64(x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    return _log32(x) if x.dtype == tl.float32 else _log64(x)


_PRIMITIVES |= {"exp": _exp, "log": _log, "log1p": _log1p, "distance": _distance, "clipped": _clipped}
_compiled = rebind(formula, triton.jit, tl.constexpr, **_PRIMITIVES)
example, focused, label, loss, slope = (
    getattr(_compiled, name) for name in ("example", "focused", "label", "loss", "slope")
)
chosen_loss, chosen_slope = _compiled.chosen_loss, _compiled.chosen_slope

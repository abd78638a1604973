"""Branch-free exp, log and log1p, on the ranges that the formula needs, for the compiled kernels.

numba's own are scalar library calls, and a GPU's fast exp loses digits in the tails.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial


def _economise(taylor: list[float], low: float, high: float, terms: int) -> tuple[float, ...]:
    """A near-minimax polynomial, highest power first: the series cut short in the Chebyshev basis."""
    series = Polynomial(taylor).convert(kind=Chebyshev, domain=[low, high]).truncate(terms)
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


def constants(bits: int) -> dict[str, Any]:
    info = np.finfo(np.float32 if bits == 32 else np.float64)
    bias = 1 - info.minexp
    exp_terms, log_terms = (5, 4) if bits == 32 else (10, 10)
    # (exp(r) − 1 − r) / r², and (2·atanh(t / 2) − t) / t³ as a series in t².
    exp_taylor = [1 / math.factorial(k + 2) for k in range(exp_terms + 4)]
    log_taylor = [1 / ((2 * k + 3) * 4 ** (k + 1)) for k in range(log_terms + 8)]
    return {
        # Here the exponent field reaches 0, so all that lies lower gives exactly 0.
        "LOWEST": -bias * math.log(2),
        # Adding this rounds to a whole number k, and leaves k + bias in the lowest bits.
        "ROUNDER": 1.5 * 2.0**info.nmant + bias,
        "BIAS": float(bias),
        "EXP_TERMS": exp_terms,
        "LOG_TERMS": log_terms,
        "EXP_SERIES": _economise(exp_taylor, -math.log(2) / 2, math.log(2) / 2, exp_terms),
        "LOG_SERIES": _economise(log_taylor, 0, 4 / 9, log_terms),
    }


LOG2_E = 1 / math.log(2)
# ln 2 in two parts. The first has nine bits, so that k times it is exact.
LN2_HIGH = 355 / 512
LN2_LOW = -2.1219444005469058277e-4
SQRT_2 = math.sqrt(2)
LIFT_BITS, LIFT = 60.0, 2.0**60  # makes every subnormal number a normal one
INFINITY = math.inf

# Each back end supplies these, and the names that `constants` gives.
LOWEST: Any = None
ROUNDER: Any = None
BIAS: Any = None
EXP_TERMS: Any = None
LOG_TERMS: Any = None
EXP_SERIES: Any = None
LOG_SERIES: Any = None
where: Any = None
divide_roughly: Any = None
unrolled: Any = None
low_bits_as_exponent: Any = None
exponent_bits: Any = None


def polynomial(x: Any, coefficients: Any, terms: Any) -> Any:
    value = x * coefficients[0] + coefficients[1]
    for k in unrolled(2, terms):
        value = value * x + coefficients[k]
    return value


def exp(x: Any) -> Any:
    """exp(x) for x ≤ 0, as 2ᵏ · exp(r) with |r| ≤ ln(2) / 2."""
    bounded = where(x < LOWEST, LOWEST, x)
    rounded = bounded * LOG2_E + ROUNDER
    k = rounded - ROUNDER
    r = (bounded - k * LN2_HIGH) - k * LN2_LOW
    return ((polynomial(r, EXP_SERIES, EXP_TERMS) * r + 1.0) * r + 1.0) * low_bits_as_exponent(rounded)


def log1p(x: Any) -> Any:
    """log(1 + x) for x in [−1/2, 1], as 2·atanh(t / 2) with t = x / (1 + x / 2) = x − x·t / 2."""
    t = divide_roughly(x, 1.0 + 0.5 * x)
    square = t * t
    # x leads, so the rounding of t touches only the smaller terms.
    return x + t * (square * polynomial(square, LOG_SERIES, LOG_TERMS) - 0.5 * x)


def log(x: Any) -> Any:
    """log(x) for x ≤ 2⁶⁴, as k·ln(2) + log(m) with m within √2 of 1."""
    lifted = x * LIFT
    lifted_k = exponent_bits(lifted * SQRT_2) - BIAS
    m = lifted * low_bits_as_exponent(-lifted_k + ROUNDER)
    k = lifted_k - LIFT_BITS
    value = k * LN2_HIGH + (log1p(m - 1.0) + k * LN2_LOW)
    return where(x > 0.0, value, where(x == 0.0, -INFINITY, x * (INFINITY * 0.0)))

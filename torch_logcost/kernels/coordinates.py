"""Cyclic coordinate descent, written once: numba compiles it, and it also runs as it stands."""

from typing import Any


def sweep_coordinates(
    add_row: Any, context: Any, n: int, thresholds: Any, x: Any, gradient: Any, sweeps: int, enough: float
) -> float:
    """`add_row(j, multiple, context)` adds that multiple of the matrix's row j to the gradient."""
    gained, share = 0.0, 0.0
    for _ in range(sweeps):
        gain = 0.0
        for j in range(n):
            free = x[j] - gradient[j]
            value = max(free - thresholds[j], 0.0) + min(free + thresholds[j], 0.0)  # the soft threshold
            if value != x[j]:
                add_row(j, value - x[j], context)
                gain += (value - x[j]) ** 2
                x[j] = value
        gained += gain
        share = gain / gained if gain else 0.0
        if share <= enough:
            break
    return share

"""The options of a fit, and their checks."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._arrays import Vector
from .solver import Settings

MAX_ITER = {"auto": 2000, "gd": 10000}
FLOAT32_TOL, FLOAT64_TOL = 1e-10, 1e-16


class Options(NamedTuple):
    standardize: bool = False
    folds: Any = 5
    offset: Vector | str | None = None
    firth: bool = False
    sample_weight: Vector | None = None
    bias: bool = True
    solver: str = "auto"
    lr: float | None = None
    max_iter: int | None = None
    tol: float | None = None
    device: torch.device | str | None = None
    progress: bool = False
    group: "dist.ProcessGroup | None" = None


def paired(l1s: Any, l2s: Any) -> list[tuple[Any, Any]]:
    if l1s is None and l2s is None:
        raise ValueError("fit_path needs l2s or l1s")
    if any(isinstance(each, str) for each in (l1s, l2s)):
        raise ValueError('l2s and l1s must be numbers; for "cv", use fit')
    given = [0.0 if each is None else each for each in (l1s, l2s)]
    given = [list(each) if isinstance(each, Iterable) and getattr(each, "ndim", None) != 0 else each for each in given]
    lengths = [len(each) for each in given if isinstance(each, list)]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"l1s has {lengths[0]} penalties and l2s has {lengths[1]}; give as many of each, or one number"
        )
    return list(
        zip(*(each if isinstance(each, list) else [each] * max(lengths, default=1) for each in given), strict=True)
    )


def checked_pair(l1: Any, l2: Any, settings: Settings) -> tuple[Any, Any]:
    pair = _penalty("l1", l1), _penalty("l2", l2)
    if pair == ("cv", "cv"):
        raise ValueError('l1 and l2 cannot both be "cv"; give one of them a number')
    other = 'solver="gd"' if settings.lr is None else "lr"
    if pair[0] and settings.solver == "gd":
        raise ValueError(f"l1 cannot be used with {other}, since gradient descent gives no exact zeros; leave that out")
    if settings.firth and (any(pair) or settings.solver == "gd"):
        raise ValueError(f"firth cannot be used with {'l1' if pair[0] else 'l2' if pair[1] else other}; leave one out")
    if "cv" in pair and settings.lr is not None:
        raise ValueError('l2="cv" cannot be used with lr, since no one rate suits every penalty; leave lr out')
    return pair


def _penalty(name: str, value: Any) -> float | str:
    if isinstance(value, str) and value.isalpha():
        if value != "cv":
            raise ValueError(f'{name} must be a number or "cv", but is {value!r}')
        return value
    return _number(name, value)


def _number(name: str, value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def checked_settings(options: Options, is_rounded: bool) -> Settings:
    solver, lr, max_iter, tol = options.solver, options.lr, options.max_iter, options.tol
    if solver not in MAX_ITER:
        raise ValueError(f"solver must be 'auto' or 'gd', but is {solver!r}")
    if lr is not None:
        solver, lr = "gd", float(lr)
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be finite and above 0, but is {lr}")
    if max_iter is not None and not (isinstance(max_iter, Integral) and max_iter >= 0):
        raise ValueError(f"max_iter must be a whole number, 0 or more, but is {max_iter!r}")
    if tol is None:
        tol = FLOAT32_TOL if is_rounded else FLOAT64_TOL
    return Settings(
        solver, lr, MAX_ITER[solver] if max_iter is None else int(max_iter), _number("tol", tol), bool(options.firth)
    )


def agreed_by_all(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    for rank, given in enumerate(ranks):
        for name, value in given.items():
            if value != ranks[0][name]:
                raise ValueError(f"the {name} is {value} on rank {rank}, but {ranks[0][name]} on rank 0")
    return ranks[0]

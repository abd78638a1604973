"""Clocks, memory gauges and table rows."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], object]
ROUNDS = 5
is_quick = False


def rows(every: Sequence[Any], *headlines: Any) -> Sequence[Any]:
    """In the quick form, only those that the README quotes."""
    return headlines if is_quick else every


def seconds(work: Work) -> float:
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    finish()
    start = time.perf_counter()
    work()
    finish()
    return time.perf_counter() - start


def race(*works: Work, rounds: int = ROUNDS, each: float = 0.1) -> list[float]:
    """Each work's median time in its best round. They take turns, so that all meet the same machine."""
    for work in works:
        work()
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            times, spent = [], 0.0
            while spent < each:
                times.append(seconds(work))
                spent += times[-1]
            best[index] = min(best[index], statistics.median(times))
    return best


def extra_mebibytes(work: Work, device: torch.device) -> float:
    """The peak above what was held before. On the CPU this needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = int(re.findall(r"VmRSS:\s*(\d+)", status.read_text())[0])
    work()
    return (int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) - before) / 1024


def duration(value: float) -> str:
    scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}"


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.{2 if theirs / ours < 10 else 1}f}x"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))

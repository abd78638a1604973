"""The main ratios again: in and out of cache, on one and two threads, and with both sides held to AVX2."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

from torch_logcost import bce_cost, fit, logistic_cost

from .costs import compiled, labelled, problem, step, torch_cost, torch_loss
from .fits import correlated
from .timing import duration, header, race, ratio, row

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def other_processors(device: torch.device) -> None:
    """On one thread, in cache, and with AVX2 alone"""
    costs = "`bce_cost`, 2^16", "2^20", "2^24", "`logistic_cost`, 8 MB × 300", "268 MB × 31", "268 MB × 300"
    header("Instructions", "Threads", *costs, "8 labels", "`fit`, 700,000 × 33")
    for name, settings in (("native", {}), ("AVX2", AVX2)):
        command = [sys.executable, "-m", "benchmarks.robustness", name]
        subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | settings, check=True)


def _rows(name: str) -> None:
    cpu = torch.device("cpu")
    cases = [(bce_cost, torch_loss, labelled(cpu, 2**power)) for power in (16, 20, 24)]
    shapes = [(2**21 // 300, 300), (2**26 // 31, 31), (2**26 // 300, 300), (8192, 768, 8)]
    cases += [(logistic_cost, torch_cost, problem(cpu, *shape)) for shape in shapes]
    X, y = correlated(700_000, 33)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        cells = []
        for ours, theirs, arguments in cases:
            torch.compiler.reset()
            times = race(*(step(function, *arguments) for function in (ours, theirs, compiled(theirs))), rounds=3)
            cells.append(ratio(min(times[1:]), times[0]))
        row(name, threads, *cells, duration(race(partial(fit, X, y), rounds=3)[0]))


if __name__ == "__main__":
    _rows(sys.argv[1])

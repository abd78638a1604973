"""What only whole processes show: the command, the first call, and fits across ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from .fits import correlated
from .timing import duration, header, ratio, row

PANDAS_TRAIN = """
import pickle, sys, pandas
from sklearn.linear_model import LogisticRegression
table = pandas.read_csv(sys.argv[1])
model = LogisticRegression(C=float("inf"), solver="newton-cholesky").fit(table.iloc[:, :-1], table.y)
print(model.intercept_, model.coef_)
pickle.dump(model, open(sys.argv[2], "wb"))
"""
PANDAS_PREDICT = """
import pickle, sys, pandas
p = pickle.load(open(sys.argv[1], "rb")).predict_proba(pandas.read_csv(sys.argv[2]).iloc[:, :-1])[:, 1]
pandas.DataFrame({"probability": p, "prediction": (p > 0.5) * 1}).to_csv(sys.stdout, index=False)
"""
# A child's peak memory starts from its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
FIRST_CALL = """
import time, torch, torch_logcost as lc
X, y, w = torch.randn(1000, 30), torch.rand(1000), torch.zeros(30, requires_grad=True)
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
RANK = """
import time, torch, torch.distributed as dist, torch_logcost
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
X = torch.randn(2_000_000 // dist.get_world_size(), 100)
y, message, times = torch.rand(len(X)) < X[:, 0].sigmoid(), torch.zeros(102, dtype=torch.float64), []
for work in [lambda: torch_logcost.fit(X, y, group=dist.group.WORLD)] * 4 + [lambda: dist.all_reduce(message)] * 201:
    start = time.perf_counter()
    work()
    times.append(time.perf_counter() - start)
if dist.get_rank() == 0:
    print(min(times[:4]), sorted(times[4:])[100])
dist.destroy_process_group()
"""


def python(*arguments: object, **variables: str) -> list[float]:
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, capture_output=True, env=os.environ | variables
    )
    return [float(word) for word in done.stdout.split()]


def command(device: torch.device) -> None:
    """The command, as whole processes, against pandas with scikit-learn's newton-cholesky"""
    header("Work", "Ours", "Peer", "Ratio", "Our peak MiB", "Peer's")
    with tempfile.TemporaryDirectory() as folder:
        table, model, pickled = (Path(folder, name) for name in ("table.csv", "model", "pickle"))
        for m in (1000, 10**6):
            names = ",".join([*(f"x{j}" for j in range(30)), "y"])
            np.savetxt(table, np.column_stack(correlated(m, 30)), "%.7g", ",", header=names, comments="")
            for name, ours, theirs in (
                ("train", [table, "--out", model, "--device", device], [PANDAS_TRAIN, table, pickled]),
                ("predict", [model, table], [PANDAS_PREDICT, pickled, table]),
            ):
                sides = ["-m", "torch_logcost", name, *ours], ["-c", *theirs]
                runs = [[python("-c", MEASURE, sys.executable, *side) for side in sides] for _ in range(5)]
                (our_time, our_peak), (their_time, their_peak) = np.median(runs, axis=0)
                row(
                    f"`{name}`, {m:,} × 30",
                    duration(our_time),
                    duration(their_time),
                    ratio(their_time, our_time),
                    f"{our_peak:.0f}",
                    f"{their_peak:.0f}",
                )
    print(f"\n`--help` takes {duration(python('-c', MEASURE, sys.executable, '-m', 'torch_logcost', '--help')[0])}.")


def first_call(device: torch.device) -> None:
    """The first call in a process"""
    header("Call", "Cold cache", "Warm cache")
    for call in ("bce_cost(X @ w, y).backward()", "logistic_cost(X, y, w).backward()", "fit(X, y)"):
        with tempfile.TemporaryDirectory() as cache:
            times = [python("-c", FIRST_CALL.format(f"lc.{call}"), NUMBA_CACHE_DIR=cache)[0] for _ in range(2)]
        row(f"`{call.split('(')[0]}`", *map(duration, times))


def ranks(device: torch.device) -> None:
    """`fit` on 2,000,000 × 100 across ranks: gloo on loopback, one thread each"""
    header("Ranks", "Fit", "One all-reduce of 102 numbers")
    for count in (1, 2, 4):
        if count <= (os.cpu_count() or 1):
            launch = [
                "-m",
                "torch.distributed.run",
                "--nproc-per-node",
                count,
                "--master-addr",
                "127.0.0.1",
                "--no-python",
            ]
            row(count, *map(duration, python(*launch, sys.executable, "-c", RANK, OMP_NUM_THREADS="1")))

"""What each of three ranks runs for test_distributed.py. It prints its findings as JSON."""

import json
import os
import sys
import warnings
from datetime import timedelta

import numpy as np
import pyarrow as pa
import sales
import scipy.sparse
import torch
import torch.distributed as dist
from reference import base_data, coefficients, correlated

from torch_logcost import LogisticUnit, fit, fit_path
from torch_logcost.training.objective import Objective
from torch_logcost.training.steps import subsample

WIDE_PATH = np.geomspace(0.01, 0.004, 5)


def problems():
    """Sorted by class, so that the first shard has one class alone."""
    X, y = base_data(20_000)
    order = np.argsort(y, kind="stable")
    X, y = X[order] + [1e6, 0], y[order]
    rare = np.arange(len(y)) >= len(y) - 3
    levels = scipy.sparse.eye_array(8500, format="csr")[np.arange(len(y)) % 8500]
    noise = np.random.default_rng(1).standard_normal((len(y), 300))
    return {
        "plain": (X, y, {}),
        "signed, by descent": (X, 2 * y - 1, {"solver": "gd"}),
        "dependent": (X[:, [0, 1, 1]], y, {}),
        "separated": (np.column_stack([X, rare]), y, {}),
        "completely separated": (np.column_stack([X, y]), y, {}),
        "separated by the baseline": (np.column_stack([X, ~rare]), y, {}),
        "an outlier": (np.vstack([X[:-1], [1e15, 0]]), y, {}),
        "wide, separated": (scipy.sparse.hstack([X, levels[:, 1:]], "csr"), y, {}),
        "lasso": (np.column_stack([X, noise]), y, {"l1": 0.01, "standardize": True}),
        "sparse lasso": (scipy.sparse.hstack([X, levels], "csr"), y, {"l1": 6e-5}),
        "cross-validated": (np.column_stack([X, noise[:, :9]]), y, {"l2": "cv", "folds": np.arange(len(y)) % 3}),
        "many labels": (X, noise[:, :8] + X[:, 1:] > np.append(np.zeros(7), 99), {"l2": 0.01}),
        "offset": (X, y, {"offset": noise[:, 0], "sample_weight": noise[:, 1] ** 2}),
        "firth": (np.column_stack([X, rare]), y, {"firth": True}),
        "very tall": (np.tile(X, (30, 1)), np.tile(y, 30), {}),
        "sparse": (scipy.sparse.csr_array(X), y, {"l2": 0.01}),
        "wide": (
            scipy.sparse.hstack([scipy.sparse.csr_array(X), scipy.sparse.eye_array(len(y))], "csr"),
            y,
            {"l2": 0.01},
        ),
    }


def sorted_frame():
    """No third of it holds every city or, for the first, both classes."""
    order = np.lexsort((sales.CITY, sales.Y))
    frame = pa.table({"age": sales.AGE[order], "city": sales.CITY[order]})
    return frame, np.where(sales.Y, "yes", "no")[order]


def summary(X, y, **options):
    with warnings.catch_warnings(action="ignore"):
        result = fit(X, y, **options)
    numbers = [] if "completely" in result.message else [result.cost, *coefficients(result)[:2]]
    if result.status == "converged" and not (result.l1 or result.l2):
        table = result.inference(clusters=np.floor(10 * X[:, 1]) if "offset" in options else None)
        numbers += [table.std_errors[1].item(), table.upper[1].item(), result.aic, result.null_deviance]
    return [result.status, result.separating_columns, result.dependent_columns], numbers


def _shard(options, rows):
    return {name: value[rows] if isinstance(value, np.ndarray) else value for name, value in options.items()}


def failure(*arguments, **options):
    try:
        fit(*arguments, group=dist.group.WORLD, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def ddp_gradient(X, y, wrap):
    unit = LogisticUnit.from_parameters(torch.ones(2, dtype=torch.float64), torch.zeros((), dtype=torch.float64))
    model = wrap(unit)
    model(torch.tensor(X), torch.tensor(y)).backward()
    return unit.weight.grad.tolist()


def main(rank, store):
    torch.set_num_threads(1)
    subsample.LEAST_ENTRIES = 10**6
    dist.init_process_group("gloo", f"file://{store}", timeout=timedelta(seconds=120), world_size=3, rank=rank)
    group, mine = dist.group.WORLD, [slice(0, 0), slice(0, 3000), slice(3000, None)][rank]
    found = {
        name: summary(X[mine], y[mine], group=group, **_shard(options, mine))
        for name, (X, y, options) in problems().items()
    }
    X, y = base_data(300)
    wide, labels = correlated(300, 2000)
    path = fit_path(wide[rank::3], labels[rank::3], l1s=WIDE_PATH, group=group)
    found["wide path"] = [result.cost for result in path]
    found["path"] = [result.cost for result in fit_path(X[rank::3], y[rank::3], [1, 0.01], group=group)]
    frame, names = sorted_frame()
    shard = slice(100 * rank, 100 * rank + 100)
    found["frame"] = repr(fit(frame[shard], names[shard], group=group).inference())
    found["ddp"] = ddp_gradient(X[rank::3], y[rank::3], torch.nn.parallel.DistributedDataParallel)
    odd = rank == 1
    found["errors"] = [
        failure(X * np.nan if odd else X, y),
        failure(X, y[:5] if odd else y),
        failure(X, 2 * y if odd else y),
        failure(X[:, :1] if odd else X, y),
        failure(X, y, l2=float(odd)),
        failure("text" if odd else X, y),
    ]
    if odd:
        print(json.dumps(found), flush=True)
        Objective.evaluate = lambda *_: os._exit(0)
    found["death"] = failure(X, y)
    print(json.dumps(found), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

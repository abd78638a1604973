"""The work that the GPU kernels are tuned on."""

from functools import partial

import torch

from torch_logcost import bce_cost, fit, focal_loss, logistic_cost

from .costs import COLUMNS, compare, labelled, problem, textbook_focal, torch_cost, torch_loss
from .timing import duration, header, race


def targets(device: torch.device) -> None:
    """The costs and `fit` at a GPU's sizes"""
    power = 26 if device.type == "cuda" else 16  # the CPU only tries the script out
    header(*COLUMNS)
    for dtype in (torch.float32, torch.bfloat16):
        arguments = labelled(device, 2**power, dtype=dtype)
        compare(f"`bce_cost`, 2^{power}, {dtype}", bce_cost, torch_loss, *arguments)
        focal = (partial(each, reduction="sum") for each in (focal_loss, textbook_focal))
        compare(f"`focal_loss`, 2^{power}, {dtype}", *focal, *arguments)
    for n in (30, 300, 2000):
        m = 2 ** (power + 3) // n
        compare(f"`logistic_cost`, {m:,} × {n:,}", logistic_cost, torch_cost, *problem(device, m, n))

    X = torch.randn(20_000_000 >> (26 - power), 128, device=device)
    y = torch.rand(len(X), device=device) < torch.sigmoid(X @ torch.randn(128, device=device) / 6)
    result, (time,) = fit(X, y), race(lambda: fit(X, y))
    print(f"\n`fit` on {len(X):,} × 128: {duration(time)}, {result.status} after {result.iterations} steps.")

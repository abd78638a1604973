"""Heads with many labels, in time and memory."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_logcost import LabelIds, logistic_cost

from . import timing
from .costs import COLUMNS, compiled, problem, step, torch_cost, torch_loss
from .timing import Work, duration, extra_mebibytes, header, race, ratio, row


def _memory(works: list[Work], *tensors: Tensor) -> list[str]:
    found = []
    for work in works:
        for tensor in tensors:
            tensor.grad = None
        found.append(f"{extra_mebibytes(work, tensors[0].device):,.0f}")
    return found


def _contest(name: str, ours: Work, theirs: object, *arguments: Tensor) -> None:
    torch.compiler.reset()
    works = [ours, *(step(function, *arguments) for function in (theirs, compiled(theirs)))]
    times = race(*works, rounds=3)
    row(name, *map(duration, times), ratio(min(times[1:]), times[0]), *_memory(works, *arguments))


def _header() -> None:
    header(*COLUMNS, "Our extra MiB", "Eager's", "Compiled's")


def many_labels(device: torch.device) -> None:
    """`logistic_cost` with many labels"""
    _header()
    X, Y, w, b = problem(device, 4096, 64, 60_000)
    _contest("m = 4,096, n = 64, k = 60,000", step(logistic_cost, X, Y, w, b), torch_cost, X, Y, w, b)
    if timing.is_quick:
        return
    _contest("the same, sparse Y", step(logistic_cost, X, Y.to_sparse_csr(), w, b), torch_cost, X, Y, w, b)
    pos_weight, mask = 1 + torch.rand_like(b), torch.rand_like(Y) < 0.8

    def with_options(X: Tensor, Y: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return (torch_loss(F.linear(X, w, b), Y, pos_weight=pos_weight, reduction="none") * mask).sum() / mask.sum()

    ours = step(partial(logistic_cost, pos_weight=pos_weight, mask=mask), X, Y, w, b)
    _contest("the same, `pos_weight` and `mask`", ours, with_options, X, Y, w, b)
    arguments = problem(device, 4096, 768, 15_000)
    _contest("m = 4,096, n = 768, k = 15,000", step(logistic_cost, *arguments), torch_cost, *arguments)

    pairs = [F.normalize(torch.randn(8192, 256, device=device)).requires_grad_() for _ in range(2)]
    pairs += [torch.tensor(value, device=device, requires_grad=True) for value in (2.3, -10.0)]
    _contest("SigLIP, batch 8,192, n = 256, `LabelIds`", step(_siglip, *pairs), _textbook_siglip, *pairs)


def _siglip(images: Tensor, texts: Tensor, log_t: Tensor, b: Tensor) -> Tensor:
    matches = LabelIds(torch.arange(len(images), device=images.device))
    return logistic_cost(images * log_t.exp(), matches, texts, b, reduction="sum") / len(images)


def _textbook_siglip(images: Tensor, texts: Tensor, log_t: Tensor, b: Tensor) -> Tensor:
    signs = 2 * torch.eye(len(images), device=images.device) - 1
    return -F.logsigmoid(signs * (images * log_t.exp() @ texts.T + b)).sum() / len(images)


def few_labels(device: torch.device) -> None:
    """`logistic_cost` with a few labels, where X needs a gradient"""
    _header()
    for m, n, k in ((256, 128, 10), (2048, 256, 4), (8192, 768, 2), (8192, 768, 16), (200_000, 32, 3), (50_000, 8, 16)):
        X, *rest = problem(device, m, n, k)
        arguments = X.requires_grad_(), *rest
        _contest(f"m = {m:,}, n = {n}, k = {k}", step(logistic_cost, *arguments), torch_cost, *arguments)


def under_the_compiler(device: torch.device) -> None:
    """`logistic_cost` under `torch.compile(fullgraph=True)`, against itself in eager mode"""
    header("Work", "Eager", "Compiled", "Time, compiled over eager", "Eager's extra MiB", "Compiled's")
    for shape, of_X in (
        ((4096, 64, 60_000), False),
        ((8192, 256, 8192), True),
        ((200_000, 300), False),
        ((200_000, 300), True),
    ):
        torch.compiler.reset()
        X, *rest = problem(device, *shape)
        arguments = X.requires_grad_(of_X), *rest
        works = [step(function, *arguments) for function in (logistic_cost, compiled(logistic_cost))]
        times = race(*works, rounds=3)
        name = " × ".join(f"{size:,}" for size in shape) + ", X needs a gradient" * of_X
        row(name, *map(duration, times), f"{times[1] / times[0]:.2f}", *_memory(works, *arguments))

"""Which device a fit computes on."""

import math
from typing import Any

import torch
from torch import Tensor

# The CPU fits this many entries in about the time that a card takes to start and to compile its kernels.
WORTH_A_CARD = 2**27
CPU = torch.device("cpu")


def resolve_device(device: torch.device | str | None, X: Any, is_shard: bool = False) -> torch.device:
    """The solver needs float64, so data on a device without it is read by the CPU."""
    home = X.device if isinstance(X, Tensor) else CPU
    if device == "auto" and home.type != "cuda":
        # Shards differ in size, but their ranks must choose alike.
        is_wanted = (is_shard or _entries(X) >= WORTH_A_CARD) and torch.cuda.is_available()
        return _with_index(torch.device("cuda")) if is_wanted and not _fault(torch.device("cuda")) else CPU
    chosen = home if device is None or device == "auto" else torch.device(device)
    if chosen.type != "cuda":
        return CPU
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {chosen} was asked for, but torch sees no such GPU; use cpu or auto")
    if chosen != home and (fault := _fault(chosen)):
        raise ValueError(f"device {chosen} was asked for, but it cannot be used ({fault}); use cpu or auto")
    return _with_index(chosen)


def _with_index(card: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if card.index is None else card.index)


def _entries(X: Any) -> int:
    if isinstance(X, Tensor) and X.layout != torch.strided:
        return len(X.coalesce().values() if X.is_sparse else X.values())
    return X.nnz if hasattr(X, "tocsr") else math.prod(getattr(X, "shape", ()))


def _fault(card: torch.device) -> str:
    """Why not even torch can run there: it has no code for the card, say, or another process has filled it."""
    try:
        torch.ones(1, device=card)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's allocator has a class of error for it; the driver and cuBLAS have words."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    )

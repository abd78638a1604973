"""Blocks of an X that stays on the host, each copied to the card while the one before is worked on."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._sparse import csr

BLOCKS_AHEAD = 2  # with no limit, the host would queue all of X for the card


def streamed(blocks: Iterator[tuple[slice, Tensor]], copies: Any) -> Iterator[tuple[slice, Tensor]]:
    """`copies` is a stream of the card's, for the copies alone."""
    work = torch.cuda.current_stream(copies.device)
    unfinished: deque[Any] = deque()

    def copied(part: Tensor) -> Tensor:
        pinned = torch.empty_like(part, pin_memory=True).copy_(part)  # from other memory the copy would block
        with torch.cuda.stream(copies):
            copy = pinned.to(copies.device, non_blocking=True)
        copy.record_stream(work)  # or its memory could take a later block while the work still reads it
        return copy

    for rows, X in blocks:
        if len(unfinished) == BLOCKS_AHEAD:
            unfinished.popleft().synchronize()
        parts = [*map(copied, [X] if X.layout == torch.strided else [X.crow_indices(), X.col_indices(), X.values()])]
        work.wait_stream(copies)
        yield rows, parts[0] if len(parts) == 1 else csr(parts[0], parts[1], parts[2], X.shape)
        unfinished.append(work.record_event())

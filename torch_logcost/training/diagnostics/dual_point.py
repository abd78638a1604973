"""The rows' part of a dual point that is found in rounds, each of which corrects the Newton step."""

import numpy as np
import torch
from torch import Tensor

from ..._transfers import to_host
from ..curvature.hessian import Hessian


class RowShifts:
    """A row's t is what the step does to its logit, times its ratio. `rows` has each chunk's ω and ratios."""

    def __init__(self, hessian: Hessian, rows: list[tuple[Tensor, Tensor | float]]) -> None:
        self._hessian, self._rows = hessian, rows
        self._moves = [torch.zeros_like(omega) for omega, _ in rows]

    def add(self, correction: np.ndarray) -> tuple[np.ndarray, float, float]:
        """The change in the gradient; and for the whole step so far, the largest |t| and Σ share·curvature·t²."""
        data, change, measures = self._hessian.data, 0, []
        for chunk, (omega, ratios), moves in zip(self._hessian.chunks(), self._rows, self._moves, strict=True):
            more = torch.empty_like(moves)
            change = change + data.design.normal_product(chunk.X, omega, correction, more)
            t = moves.add_(more.masked_fill_(omega == 0, 0)) * ratios
            measures.append(torch.stack([t.abs().max(), t.mul_(moves) @ omega]))
        total, *mine = to_host(change if measures else np.zeros_like(correction), *measures)  # type: ignore[arg-type]
        largest, divergences = np.array(
            [(0, 0), *(each for shard in data.ranks.all_gather(lambda: mine) for each in shard)]
        ).T
        return data.ranks.all_reduce(total), float(largest.max()), float(divergences.sum())

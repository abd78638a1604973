"""The processes that share one fit. Without a process group, each exchange gives back what it got."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..._torch_internals import served_devices

Value = TypeVar("Value")


class Collectives:
    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        # Results keep this object. A group that they kept alive past its destruction would abort at exit.
        self._reference = None if group is None else weakref.ref(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.is_alone = group is None
        self._device = torch.device("cpu")
        if group is not None and "cpu" not in (served := served_devices(group)):
            self._device = device if device.type in served else torch.device(served[0])

    def alone(self) -> "Collectives":
        return self if self.is_alone else Collectives(None, self._device)

    @property
    def _group(self) -> Any:
        if self._reference is None:
            return None
        if (group := self._reference()) is None:
            raise RuntimeError("the process group of this fit has been destroyed")
        return group

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return self._exchange(values, lambda tensor: dist.all_reduce(tensor, group=self._group))

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        """The first rank's values. Ranks that round differently would otherwise branch apart, and hang."""
        return self._exchange(values, lambda tensor: dist.broadcast(tensor, group_src=0, group=self._group))

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """`broadcast` for any result, which the first rank alone computes."""
        return self.all_gather(lambda: compute() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def _exchange(self, values: np.ndarray, collective: Callable[[torch.Tensor], Any]) -> np.ndarray:
        if self._group is None:
            return values
        tensor = torch.from_numpy(np.ascontiguousarray(values)).to(self._device, copy=True, non_blocking=True)
        collective(tensor)
        return tensor.cpu().numpy()

    def all_gather(self, compute: Callable[[], Value]) -> list[Value]:
        """Every rank's result of `compute`. If it raises on one rank, this raises on all."""
        if self._group is None:
            return [compute()]
        try:
            mine: Any = compute()
        except Exception as error:
            kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
            mine = kind(f"rank {self.rank}: {error}")
        everyone: list[Any] = [None] * dist.get_world_size(self._group)
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(everyone, mine, group=self._group)
        for result in everyone:
            if isinstance(result, Exception):
                raise result
        return everyone

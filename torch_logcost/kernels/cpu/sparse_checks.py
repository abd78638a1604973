"""Checks a CSR matrix's indices in one read, where sorting them would take ten."""

from typing import Any

import torch
from torch import Tensor

from .jit.launch import Kernel

TASK_ENTRIES = 2**17


@Kernel
def _count_repeats(task: int, task_rows: int, m: int, n: int, starts: Any, columns: Any, last_rows: Any) -> float:
    repeats = 0
    for row in range(task * task_rows, min((task + 1) * task_rows, m)):
        for k in range(starts[row], starts[row + 1]):
            if not 0 <= columns[k] < n:
                return 1.0
            place = task * n + columns[k]
            repeats += last_rows[place] == row
            last_rows[place] = row
    return float(repeats)


def reads_as_is(X: Tensor) -> bool:
    (m, n), starts, columns = X.shape, X.crow_indices().contiguous(), X.col_indices().contiguous()
    tasks = max(1, min(torch.get_num_threads(), len(columns) // max(n, TASK_ENTRIES)))
    last_rows = starts.new_full((tasks * n,), -1, dtype=torch.int32 if m < 2**31 else torch.int64)
    return not _count_repeats(tasks, -(-m // tasks), m, n, starts, columns, last_rows)

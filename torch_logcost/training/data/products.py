"""Products on the host. Large ones stay out of NumPy's BLAS, which would start threads that spin against torch's."""

import numpy as np
import torch

from ...kernels import backend_for

SMALL = 8192  # entries


def dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(a.dot(b) if len(a) < SMALL else np.einsum("i,i", a, b))


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    if matrix.size < SMALL:
        return matrix @ vector
    values = torch.from_numpy(vector)
    is_transposed = not matrix.flags.c_contiguous
    rows = torch.from_numpy(matrix.T if is_transposed else matrix)
    return backend_for(values).product(rows, None, values, False, is_transposed).numpy()

"""The CPU back end: numba kernels on SIMD vectors, run by torch's threads."""

import torch
from numba import config

from .coordinates import descend_coordinates
from .elementwise import add_up, elementwise, rescale
from .few_labels import few_labels
from .gram import add_sparse_gram, gram
from .jit.memory import HAS_FLOAT16
from .linear import linear, normal_product, product
from .matmul import matmul
from .sparse_checks import reads_as_is

__all__ = [
    "add_sparse_gram",
    "add_up",
    "descend_coordinates",
    "elementwise",
    "few_labels",
    "gram",
    "is_usable",
    "linear",
    "matmul",
    "normal_product",
    "product",
    "reads_as_is",
    "rescale",
]


def is_usable(device: torch.device) -> bool:
    return HAS_FLOAT16 and not config.DISABLE_JIT

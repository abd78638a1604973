"""The CUDA back end: Triton kernels. Nothing here waits for the device, and no sum uses atomics."""

import os
import shutil

import torch

from ..torch_ops import (
    add_sparse_gram,
    add_up,
    descend_coordinates,
    few_labels,
    gram,
    matmul,
    normal_product,
    product,
    reads_as_is,
)
from .elementwise import elementwise, rescale
from .linear import linear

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


def is_usable() -> bool:
    """Triton needs an NVIDIA Ampere card or newer, and a C compiler for its launcher."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    majors = [torch.cuda.get_device_capability(card)[0] for card in range(torch.cuda.device_count())]
    return bool(compiler) and torch.version.hip is None and min(majors, default=0) >= 8

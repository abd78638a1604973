"""The CUDA back end: Triton kernels. Only the check of a first use waits for the device."""

import torch

from ..torch_ops import add_sparse_gram, descend_coordinates, few_labels, gram, matmul, reads_as_is
from .elementwise import add_up, elementwise, rescale
from .linear import linear, normal_product, product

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
    """Triton needs an NVIDIA Ampere card or newer."""
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8

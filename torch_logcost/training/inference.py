"""Wald statistics: what follows from the estimates and their standard errors."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Inference(NamedTuple):
    """Wald statistics in float64, the bias first where there is one. NaN marks a value that is not valid."""

    estimates: Tensor
    std_errors: Tensor
    z_values: Tensor
    p_values: Tensor
    lower: Tensor
    upper: Tensor


def wald(estimates: np.ndarray, errors: np.ndarray, level: float) -> Inference:
    values, std_errors = torch.from_numpy(estimates), torch.from_numpy(errors)
    z_values, margin = values / std_errors, NormalDist().inv_cdf((1 + level) / 2) * std_errors
    p_values = torch.erfc(z_values.abs() / math.sqrt(2))
    return Inference(values, std_errors, z_values, p_values, values - margin, values + margin)

"""The models that a fit is compared with: the bias alone, and one parameter for each row."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._transfers import Sums, appended
from ..kernels import backend_for
from ..kernels.contract import Batch
from .data.dataset import Dataset
from .diagnostics.separation import FINAL_MARGIN


class Likelihood(NamedTuple):
    """As R's glm gives them. The deviances are measured from the saturated model."""

    log_likelihood: float = math.nan
    deviance: float = math.nan
    null_deviance: float = math.nan
    aic: float = math.nan


class Baselines(NamedTuple):
    """Sums over all rows, which depend on no column."""

    null_loss: float
    saturated_loss: float
    log_binomials: float

    def likelihood(self, loss: float, parameters: float) -> Likelihood:
        """For a model with this sum of losses."""
        log_likelihood = self.log_binomials - loss
        deviance, null_deviance = (max(2 * (each - self.saturated_loss), 0.0) for each in (loss, self.null_loss))
        return Likelihood(log_likelihood, deviance, null_deviance, 2 * (parameters - log_likelihood))


def baselines(data: Dataset, null_bias: float) -> Baselines:
    response = data.response

    def sums(rows: slice) -> Tensor:
        y, weight = response.labels(rows).double().clamp(0, 1), response.weights(rows)
        entropies = torch.special.entr(y) + torch.special.entr(1 - y)
        weight = torch.ones_like(y) if weight is None else weight.double()
        return torch.stack([entropies @ weight, log_binomials(y, weight).sum()])

    saturated = data.add_up(map(sums, response.runs()), 2).tolist() if response.has_fractions else [0.0, 0.0]
    return Baselines(bias_only(data, null_bias)[0] * response.weight_sum, *saturated)


def log_binomials(shares: Tensor, trials: Tensor) -> Tensor:
    """log C(trials, successes) where the trials are whole, and else 0. As in R, the successes are rounded."""
    successes = (shares * trials).round()
    logs = (trials + 1).lgamma() - (successes + 1).lgamma() - (trials - successes + 1).lgamma()
    return logs.where(trials.frac() == 0, 0)


def bias_only(data: Dataset, bias: float) -> tuple[float, float]:
    """J and its slope in the bias, while the weights are 0. It reads no X."""
    response, share = data.response, data.response.positive_share
    if not response.has_offset:
        losses = np.logaddexp(0, [-bias, bias])
        return float(share * losses[0] + (1 - share) * losses[1]), math.exp(-losses[0]) - share

    def sums(rows: slice) -> Sums:
        y, weight, _, offset = response.of(rows)
        logits = offset.double() + bias  # type: ignore[union-attr]
        total = backend_for(logits).elementwise(Batch(logits, y, weight), 1.0, None, logits)
        return appended(logits.sum(0, keepdim=True), total)

    slope, cost = data.add_up(map(sums, response.runs()), 2) / response.weight_sum
    return float(cost), float(slope)


def null_bias(data: Dataset) -> float:
    """The best bias while the weights are 0. With one class there is none, and it is one that leaves no loss."""
    response, share = data.response, min(data.response.positive_share, 1 - 2.0**-53)
    if not data.layout.has_bias:
        return 0.0
    low, high = response.offset_range(data.ranks)
    if response.has_one_class:
        return FINAL_MARGIN - low if share > 0.5 else -FINAL_MARGIN - high
    logit = math.log(share / (1 - share))
    if low == high:
        return logit - low
    from scipy.optimize import brentq

    return float(
        brentq(lambda bias: bias_only(data, bias)[1], logit - high - 1, logit - low + 1, xtol=1e-14, maxiter=500)
    )

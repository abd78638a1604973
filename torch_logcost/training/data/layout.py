"""The one owner of the parameter vector's layout."""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    """θ = (w, c) along the last axis. Without a bias c keeps its place, and stays 0."""

    columns: int
    has_bias: bool

    @property
    def size(self) -> int:
        return self.columns + 1

    @property
    def bias_index(self) -> int:
        return self.columns

    @staticmethod
    def weights(theta: np.ndarray) -> np.ndarray:
        """A view, which may be written to."""
        return theta[..., :-1]

    @staticmethod
    def bias(theta: np.ndarray) -> np.ndarray:
        return theta[..., -1]

    @staticmethod
    def join(weights: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
        theta = np.empty((*weights.shape[:-1], weights.shape[-1] + 1), weights.dtype)
        theta[..., :-1], theta[..., -1] = weights, bias
        return theta

    def columns_among(self, indices: np.ndarray) -> list[int]:
        return indices[indices < self.columns].tolist()

    def bias_first(self, theta: np.ndarray) -> np.ndarray:
        """The order of a table of coefficients."""
        return np.roll(theta, 1, -1)[..., int(not self.has_bias) :]

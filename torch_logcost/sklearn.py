"""`fit` as a scikit-learn estimator."""

import math
import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ._arrays import Matrix
from .training.fit import fit_quietly
from .training.messages import REMEDY
from .training.solver import Status

_MATRIX = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class LogisticRegression(ClassifierMixin, BaseEstimator):
    """scikit-learn's `LogisticRegression` for two classes, solved by `fit` to a proved minimum.

    Args:
        C: the inverse of the penalty: it minimises C·Σ weight·loss plus the penalty. `np.inf` is no penalty.
        l1_ratio: r in the penalty r·Σ|w| + (1 − r)·Σw² / 2: 0 is the ridge, and 1 the lasso.
        fit_intercept: whether there is an intercept. It is never penalised.
        class_weight: a dict from class to weight, or "balanced". It multiplies `sample_weight`.

    After `fit` it has `classes_`, `coef_` of shape (1, n), `intercept_` and `n_iter_` of shape (1,), and `status_`.

    >>> LogisticRegression(C=10).fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"]).predict([[5]]).tolist()
    ['yes']
    """

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(
        self,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
    ) -> None:
        self.C, self.l1_ratio, self.fit_intercept, self.class_weight = C, l1_ratio, fit_intercept, class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.classifier_tags.multi_class = True, False
        return tags

    def fit(self, X: Matrix, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Minimises the cost, or warns.

        Args:
            X: (m, n), dense or sparse.
            y: (m,), of two classes.
            sample_weight: (m,), not negative.

        Returns:
            This estimator.
        """
        if not (isinstance(self.C, Real) and self.C > 0):
            raise ValueError(f"C must be above 0, but is {self.C!r}")
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise ValueError(f"l1_ratio must lie in [0, 1], but is {self.l1_ratio!r}")
        if y is None:
            raise ValueError("LogisticRegression requires y to be passed, but the target y is None")
        # `fit` finds values that are not finite with no pass of its own.
        matrix, labels = validate_data(self, X, ensure_all_finite=False, **_MATRIX), column_or_1d(y, warn=True)
        check_consistent_length(matrix, labels)
        classes, is_positive = _two_classes(labels)
        weight = self._weights(classes, is_positive, sample_weight)
        weight_sum = len(labels) if weight is None else float(weight.sum())
        if weight_sum == 0:
            raise ValueError("Sample weights must contain at least one non-zero number.")
        strength = 1 / (self.C * weight_sum) if 0 < weight_sum < math.inf else 0.0
        l1, l2 = strength * self.l1_ratio, strength * (1 - self.l1_ratio)
        try:
            result = fit_quietly(matrix, is_positive, l1=l1, l2=l2, sample_weight=weight, bias=self.fit_intercept)
        except ValueError:
            assert_all_finite(matrix, estimator_name=type(self).__name__, input_name="X")
            raise
        if result.status != Status.CONVERGED:
            result.column_names = getattr(self, "feature_names_in_", None)
            message = result.message.replace(REMEDY, "make C finite").replace("raise l2", "lower C")
            warnings.warn(f"The fit ended as {result.status!r}. {message}", ConvergenceWarning, stacklevel=2)
        self.classes_, self.status_, self.n_iter_ = classes, result.status, np.array([result.iterations])
        self.coef_ = result.unit.weight.detach().numpy()[None]
        self.intercept_ = np.array([0 if result.unit.bias is None else result.unit.bias.item()], self.coef_.dtype)
        return self

    def _weights(self, classes: np.ndarray, is_positive: np.ndarray, sample_weight: Any) -> np.ndarray | None:
        if isinstance(sample_weight, Real):
            sample_weight = np.full(len(is_positive), sample_weight)
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if sample_weight.shape != is_positive.shape:
                raise ValueError(f"sample_weight has shape {sample_weight.shape}, but y has {is_positive.shape}")
        if self.class_weight is None:
            return sample_weight
        sums = np.bincount(is_positive, sample_weight, 2) if isinstance(self.class_weight, str) else None
        factors = compute_class_weight(self.class_weight, classes=classes, y=classes, sample_weight=sums)
        weight = factors[is_positive.view(np.uint8)]
        return weight if sample_weight is None else weight * sample_weight

    def decision_function(self, X: Matrix) -> np.ndarray:
        """w·x + b.

        Args:
            X: (m, n), dense or sparse.

        Returns:
            The logit of `classes_[1]`, for each row.
        """
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_MATRIX) @ self.coef_[0] + self.intercept_[0]

    def predict(self, X: Matrix) -> np.ndarray:
        """The likelier class.

        Args:
            X: (m, n), dense or sparse.

        Returns:
            One of `classes_` for each row.
        """
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.view(np.uint8)]

    def predict_proba(self, X: Matrix) -> np.ndarray:
        """Both classes' probabilities.

        Args:
            X: (m, n), dense or sparse.

        Returns:
            (m, 2), in the order of `classes_`.
        """
        odds_against = -self._both_logits(X)
        with np.errstate(over="ignore"):  # NumPy's exp is several times as fast as SciPy's expit
            return 1 / (1 + np.exp(odds_against, out=odds_against))

    def predict_log_proba(self, X: Matrix) -> np.ndarray:
        """The logarithms of `predict_proba`, exact in both tails.

        Args:
            X: (m, n), dense or sparse.

        Returns:
            (m, 2), in the order of `classes_`.
        """
        return log_expit(self._both_logits(X))

    def _both_logits(self, X: Matrix) -> np.ndarray:
        """1 − p would lose the small probabilities."""
        logits = self.decision_function(X)
        return np.column_stack([-logits, logits])


def _two_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes in order, and which rows hold the second. Sorting y would take as long as the fit."""
    differs = y != y[0]
    other = int(differs.argmax())
    if (differs & (y != y[other])).any() or y[0] != y[0]:
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        raise ValueError(
            f"Only binary classification is supported. y has {len(np.unique(y))} classes; "
            "wrap the estimator in sklearn.multiclass.OneVsRestClassifier"
        )
    pair = y[[0, other]]
    assert_all_finite(pair, input_name="y")
    check_classification_targets(pair)
    if not other:
        raise ValueError(f"y has only one class, {y[0]}; a fit needs two")
    return np.sort(pair), differs if pair[0] < pair[1] else ~differs

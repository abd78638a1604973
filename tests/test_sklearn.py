"""The estimator, against scikit-learn's own and inside its tools."""

import os

import numpy as np
import pytest
import scipy.sparse
import sklearn.linear_model
from reference import assert_near, base_data, run_python
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from torch_logcost.sklearn import LogisticRegression


def peer(**options):
    return sklearn.linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator():
    outcomes = check_estimator(LogisticRegression(), on_fail=None)
    assert len(outcomes) > 50
    assert [(each["check_name"], each["exception"]) for each in outcomes if each["status"] == "failed"] == []


@pytest.mark.parametrize(
    "options",
    [{}, {"C": 0.01, "fit_intercept": False}, {"C": np.inf}, {"class_weight": "balanced"}, {"class_weight": {"no": 3}}],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_parameters_mean_what_scikit_learns_do(options, weighted):
    X, y = base_data(400)
    y, weight = np.where(y, "yes", "no"), np.arange(400) % 5 / 2 if weighted else None
    ours, theirs = (
        LogisticRegression(**options).fit(scipy.sparse.csc_array(X), y, weight),
        peer(**options).fit(X, y, weight),
    )
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        assert_near(getattr(ours, method)(X), getattr(theirs, method)(X), 1e-7)
    assert (ours.predict(X) == theirs.predict(X)).all()
    assert (ours.coef_.shape, ours.intercept_.shape, ours.n_iter_.shape) == ((1, 2), (1,), (1,))


def test_three_classes_in_a_pipeline_under_a_grid_search():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="OneVsRestClassifier"):
        LogisticRegression().fit(X, y)
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler(), OneVsRestClassifier(estimator)),
            {"onevsrestclassifier__estimator__C": [0.1, 10]},
            scoring="neg_log_loss",
            n_jobs=jobs,
        ).fit(X, y)
        for estimator, jobs in ((LogisticRegression(), 2), (peer(), None))
    )
    assert_near(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], 1e-7)


def test_separation_warns_in_scikit_learns_terms():
    with pytest.warns(ConvergenceWarning, match="make C finite"):
        assert LogisticRegression(C=np.inf).fit([[-1], [1]], [0, 1]).status_ == "separated"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.parametrize("imported", ["before the fork", "after the fork"])
def test_forked_workers_after_the_threads_have_started(imported):
    program = f"""
import multiprocessing, numpy as np, torch
torch.set_num_threads(2)
X = torch.randn(150_000, 40, dtype=torch.float64).exp().log().numpy()
y = np.arange(len(X)) % 3 == 0
def work(_):
    from torch_logcost import fit
    from torch_logcost.sklearn import LogisticRegression
    intercept = LogisticRegression().fit(X, y).intercept_[0]
    return intercept, fit(X, y).inference().estimates[0].item(), torch.get_num_threads()
{"work(0)" * imported.startswith("before")}
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(work, [0]).get(200)[0])
"""
    assert list(map(float, run_python("-c", program).stdout.split())) == pytest.approx([-np.log(2)] * 2 + [2], rel=1e-2)

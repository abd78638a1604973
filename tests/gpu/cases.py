"""Every kind of cost and fit, for a card that is real or simulated. It needs only what the package needs."""

import numpy as np
import scipy.sparse
import torch

from torch_logcost import BCECost, BCECostLoss, LabelIds, bce_cost, fit, fit_path, focal_loss, log_loss, logistic_cost

TWO = torch.tensor(2.0)  # it stays on the host


def cost_inputs(device, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    X, Y, w = (torch.randn(shape, generator=random).to(dtype) for shape in ((301, 30), (301, 40), (40, 30)))
    ids = torch.randint(-1, 40, (301, 3), generator=random)
    return X.to(device).requires_grad_(), (Y > 0).to(device), w.to(device).requires_grad_(), ids.to(device)


COSTS = {
    "bce": lambda X, Y, w, ids: bce_cost(X, Y[:, :30]),
    "the Function": lambda X, Y, w, ids: 3 * BCECost.apply(X, Y[:, :30]),
    "no reduction": lambda X, Y, w, ids: bce_cost(X.T, 1, reduction="none").square().sum(),
    "options": lambda X, Y, w, ids: bce_cost(
        X, Y[:, :30], w[0].abs(), pos_weight=2, mask=Y[:, 10:], label_smoothing=0.1
    ),
    "a host pos_weight": lambda X, Y, w, ids: BCECostLoss(pos_weight=TWO)(X, Y[:, :30]),
    "focal": lambda X, Y, w, ids: focal_loss(X, Y[:, :30], reduction="mean", mask=Y[:, :1]),
    "focal, γ = 1.5": lambda X, Y, w, ids: focal_loss(X, Y[:, :30], -1, 1.5, "sum"),
    "log_loss": lambda X, Y, w, ids: (log_loss(X.sigmoid(), Y[:, :30]) * log_loss(0.5, Y[:, :30])).sum(),
    "one label": lambda X, Y, w, ids: logistic_cost(X, Y[:, 0], w[0], w[1, 0]),
    "one label, options": lambda X, Y, w, ids: logistic_cost(
        X, Y[:, 0], w[0], 0.5, sample_weight=Y[:, 1], pos_weight=TWO, mask=Y[:, 2]
    ),
    "column-major": lambda X, Y, w, ids: logistic_cost(X.T, Y[0, :30], X[:, 0].detach() / 20),
    "labels": lambda X, Y, w, ids: logistic_cost(X, Y, w, w[:, 0]),
    "labels, options": lambda X, Y, w, ids: logistic_cost(
        X, Y, w, 0.5, sample_weight=Y[:, 0], pos_weight=TWO, mask=~Y[0]
    ),
    "label ids alone": lambda X, Y, w, ids: logistic_cost(X.double(), LabelIds(ids), w),
    "label ids": lambda X, Y, w, ids: logistic_cost(X, LabelIds(ids), w, mask=Y[:, :1]),
}


def step(cost, inputs):
    value = cost(*inputs)
    return value, *torch.autograd.grad(value, [inputs[0], inputs[2]], materialize_grads=True)


def fit_problems(rows=6000):
    """X, y and the options of each."""
    random = np.random.default_rng(0)
    X = (random.standard_normal((rows, 12)) + np.arange(12)).astype("f4")
    Y = X[:, :8] - np.arange(8) + random.logistic(size=(rows, 8)) > 0
    y, weight, rare = Y[:, 0], random.random(rows), np.arange(rows) == np.argmax(Y[:, 0])
    words = scipy.sparse.random_array((rows, 400), density=0.02, format="csr", dtype="f4", random_state=random)
    wide, outlier = random.standard_normal((150, 2500)).astype("f4"), X.copy()
    outlier[np.argmax(y), 0] = 1e12
    return {
        "plain": (X, y, {}),
        "float64": (X.astype("f8"), y.astype("f8"), {}),
        "column-major": (np.asfortranarray(X), y, {}),
        "ridge": (X, y, {"l2": 1e-3, "standardize": True}),
        "weights": (X, 2 * y - 1, {"sample_weight": weight}),
        "fractions": (X, Y[:, :2].mean(1), {"sample_weight": np.full(rows, 2), "bias": False}),
        "descent": (X, y, {"solver": "gd"}),
        "fixed step": (X[:, :1], y, {"lr": 4.0}),
        "lasso": (X, y, {"l1": 3e-3}),
        "offset": (X, y, {"offset": weight}),
        "path": (X, y, {"l2s": [1, 0.01]}),
        "many labels": (X, Y, {"l2": 0.01}),
        "cross-validation": (X, y, {"l2": "cv", "folds": 2}),
        "firth": (X[:, :3], y, {"firth": True}),
        "dependent": (X[:, [0, 1, 1]], y, {}),
        "separated": (np.column_stack([X, rare]), y, {}),
        "completely separated": (np.column_stack([X, y]), y, {}),
        "an outlier": (outlier, y, {}),
        "sparse": (scipy.sparse.csr_array(X), y, {}),
        "sparse ridge": (words, y, {"l2": 1e-4}),
        "sparse lasso": (words, y, {"l1": 3e-4}),
        "sparse labels": (words, Y[:, :2], {"l2": 1e-3}),
        "wide": (wide, y[:150], {"l2": 0.1}),
        "wide lasso": (wide, y[:150], {"l1": 0.08}),
        "wide and sparse": (words[:300], y[:300], {"l2": 1e-3}),
    }


def fitted(X, y, options, **more):
    return fit_path(X, y, **options, **more)[-1] if "l2s" in options else fit(X, y, **options, **more)

"""The logistic-regression cost for PyTorch, exact and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _forks  # noqa: F401  (it must be there before a fork, to hear of it)

if TYPE_CHECKING:
    from .costs.bce import BCECost, bce_cost
    from .costs.focal import focal_loss
    from .costs.label_ids import LabelIds
    from .costs.log_loss import log_loss
    from .costs.logistic import logistic_cost
    from .model_file import load_model, save_model
    from .modules import BCECostLoss, LogisticUnit
    from .training.fit import fit, fit_path
    from .training.inference import Inference
    from .training.result import ConvergenceWarning, FitResult
    from .training.solver import Status

__version__ = "0.2.0"

# Each name loads at its first use, so that the command's --help does not wait for torch.
_HOMES = {
    "BCECost": "costs.bce",
    "BCECostLoss": "modules",
    "ConvergenceWarning": "training.result",
    "FitResult": "training.result",
    "Inference": "training.inference",
    "LabelIds": "costs.label_ids",
    "LogisticUnit": "modules",
    "Status": "training.solver",
    "bce_cost": "costs.bce",
    "fit": "training.fit",
    "fit_path": "training.fit",
    "focal_loss": "costs.focal",
    "load_model": "model_file",
    "log_loss": "costs.log_loss",
    "logistic_cost": "costs.logistic",
    "save_model": "model_file",
}
__all__ = [
    "BCECost",
    "BCECostLoss",
    "ConvergenceWarning",
    "FitResult",
    "Inference",
    "LabelIds",
    "LogisticUnit",
    "Status",
    "bce_cost",
    "fit",
    "fit_path",
    "focal_loss",
    "load_model",
    "log_loss",
    "logistic_cost",
    "save_model",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__

"""What is learned: features, online models, delayed feedback, the distilled net and its export.

The estimators are imported on first use, since River and numba are slow to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from online_models.estimators import GammaRegressor, KalmanFM, KalmanLR

__all__ = ["GammaRegressor", "KalmanFM", "KalmanLR"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("online_models.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

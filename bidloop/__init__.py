"""bidloop: late conversions in, calibrated ONNX models out."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bidloop.notebook import Backtest, backtest
    from bidloop.producing.producer import Producer

__all__ = ["Backtest", "Producer", "backtest"]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {"Backtest": "notebook", "backtest": "notebook", "Producer": "producing.producer"}


def __getattr__(name: str) -> Any:
    """On first use, so that a bidder imports none of what learning needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bidloop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bidloop.{_HOMES[name]}"), name)

"""bidloop: late conversions in, calibrated ONNX models out."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

from bidloop_contract.errors import InputError

if TYPE_CHECKING:
    from bidloop.notebook import Backtest, backtest
    from bidloop.producer.producer import Producer

__all__ = ["Backtest", "InputError", "Producer", "backtest"]

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {"Backtest": "notebook", "backtest": "notebook", "Producer": "producer.producer"}


def __getattr__(name: str) -> Any:
    """On first use, so that a bidder imports none of what learning needs."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bidloop' has no attribute {name!r}")
    if not importlib.util.find_spec(home := f"bidloop.{_HOMES[name]}"):
        raise AttributeError(f"bidloop.{name} is not in bidloop-client. Install bidloop instead")
    return getattr(importlib.import_module(home), name)

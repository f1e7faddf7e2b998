"""Delay methods and kinds of model, run on the same logs and judged on the same labels."""

from bidloop.backtests.comparison.runs import compare
from bidloop.backtests.comparison.table import print_comparison

__all__ = ["compare", "print_comparison"]

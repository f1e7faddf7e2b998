"""The whole loop over log files, in one process: the same stages that the agents drive."""

from bidloop.backtests.run import run_backtest

__all__ = ["run_backtest"]

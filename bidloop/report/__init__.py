"""What a backtest found: its metrics, report.html and the closing table."""

from bidloop.report.closing import print_closing
from bidloop.report.measures import measure
from bidloop.report.page import write_report

__all__ = ["measure", "print_closing", "write_report"]

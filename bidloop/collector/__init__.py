"""An HTTP service that takes notices, clicks and postbacks, and writes them to the topics."""

from bidloop.collector.connections import listen
from bidloop.collector.routes import TOKEN_VARIABLE, collector

__all__ = ["TOKEN_VARIABLE", "collector", "listen"]

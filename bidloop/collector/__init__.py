"""An HTTP service that takes notices, clicks and postbacks, and writes them to the topics."""

from bidloop.collector.access import TOKEN_VARIABLE, route_token
from bidloop.collector.connections import listen
from bidloop.collector.routes import collector

__all__ = ["TOKEN_VARIABLE", "collector", "listen", "route_token"]

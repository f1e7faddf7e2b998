"""An HTTP service that takes notices, clicks and postbacks, and writes them to the topics."""

from bidloop.http.collecting.access import TOKEN_VARIABLE, route_token
from bidloop.http.collecting.connections import listen
from bidloop.http.collecting.routes import collector

__all__ = ["TOKEN_VARIABLE", "collector", "listen", "route_token"]

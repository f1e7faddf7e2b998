"""An HTTP service that takes notices, clicks and postbacks, and writes them to the topics."""

from bidloop.http.collecting.access import TOKEN_VARIABLE, route_token
from bidloop.http.collecting.routes import collector
from bidloop.http.collecting.serving import collect

__all__ = ["TOKEN_VARIABLE", "collect", "collector", "route_token"]

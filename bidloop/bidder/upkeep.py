"""Threads that keep a bidder up."""

import logging
import threading
from collections.abc import Callable

from bidloop.bidder.scoring.model import NoVersionError
from bidloop.bidder.selection.retrieval import MissingOutputError

_log = logging.getLogger("bidloop.bidder")


def attempt(task: Callable[[], None]) -> None:
    """A failure lets the leases run out, which is the safe way to fail."""
    try:
        task()
    except (NoVersionError, MissingOutputError, OSError):
        pass  # `outcomes` counts each request that this costs
    except Exception as error:
        _log.warning("The bidder cannot keep up, and will retry: %r", error)


def repeat(task: Callable[[], None], every_s: float, until: threading.Event) -> threading.Thread:
    def run() -> None:
        while not until.is_set():
            attempt(task)
            until.wait(every_s)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread

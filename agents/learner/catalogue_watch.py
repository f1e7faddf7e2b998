"""Keeps the live learner's creatives up to date with the catalogue's files."""

import logging
import threading
from time import monotonic

from streams.creatives.catalogue import Catalogue
from streams.creatives.settings import CreativeSettings
from streams.creatives.vectors import CreativeVectors

_PAUSE_S, _LOOKING_SHARE, _RETRY_S = 1.0, 0.005, 60.0

_log = logging.getLogger(__name__)


class _StoppedError(Exception):
    pass


class CatalogueWatch:
    """It reads and encodes on a thread of its own, so that learning goes on meanwhile."""

    def __init__(self, settings: CreativeSettings, missing: tuple[str, ...]) -> None:
        self._catalogue = Catalogue(settings, missing)
        self.latest: CreativeVectors | None = None
        self.problems: list[str] = []
        self.has_tried, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name="catalogue", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        pause, retry_at = 0.0, 0.0
        while not self._stopped.wait(pause):
            started = monotonic()
            is_due = started >= retry_at or self._catalogue.has_changed()
            pause = max(_PAUSE_S, (monotonic() - started) / _LOOKING_SHARE)
            if is_due:
                retry_at = float("inf") if self._read() else monotonic() + _RETRY_S
                self.has_tried.set()

    def _read(self) -> bool:
        latest = None
        try:
            latest = self._catalogue.read(self._go_on)
            problems = self._catalogue.problems()
        except _StoppedError:
            return False
        except Exception as error:  # or the thread would end, and nobody hear of it
            problems = [f"The learner keeps the creatives that it had. {error}"]
        for problem in (own for own in problems if own not in self.problems):
            _log.warning("%s", problem)
        self.latest, self.problems = latest or self.latest, problems
        return latest is not None

    def _go_on(self, _done: float) -> None:
        if self._stopped.is_set():
            raise _StoppedError

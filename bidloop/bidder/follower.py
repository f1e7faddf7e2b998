"""The thread that keeps a bidder on the model topic's current version."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from bidloop.bidder.last_good import LastGood
from bidloop.bidder.scorer import Scorer
from streams.manifest import Version, VersionError
from streams.model_topic import Catalog, ModelReader

_TIMEOUT_S = 5.0
_RETRY_S = 1.0
_POLL_S = 1.0
_PROBE_EVERY_S = 10.0

_log = logging.getLogger("bidloop.bidder")


class Follower(threading.Thread):
    """Hands each checked version to `swap`. Whatever fails, it notes why and tries again."""

    def __init__(
        self,
        topic: str,
        client: Mapping[str, Any],
        last_good: LastGood | None,
        swap: Callable[[Scorer], None],
    ) -> None:
        super().__init__(name="bidloop-model", daemon=True)
        self.outage: str | None = "Kafka has not answered yet"
        self.refusal: str | None = None
        self.stopping = threading.Event()
        self._topic, self._client, self._last_good, self._swap = topic, client, last_good, swap
        self._serving: Scorer | None = None
        self._previous: Scorer | None = None  # kept loaded, so that a rollback takes no download
        self._handled = object()
        self._disk_tried = False

    def run(self) -> None:
        while not self.stopping.is_set():
            try:
                with ModelReader(self._topic, self._client, _TIMEOUT_S) as reader:
                    self._follow(reader)
            except Exception as error:  # a dead thread would leave the bidder stale for ever
                outage = f"{self._topic} cannot be followed: {str(error) or repr(error)}"
                if outage != self.outage:
                    _log.warning("%s", outage)
                self.outage = outage
                self._start_from_disk()
                self.stopping.wait(_RETRY_S)

    def _follow(self, reader: ModelReader) -> None:
        probe_at = 0.0
        while not self.stopping.is_set():
            if time.monotonic() >= probe_at:
                reader.catch_up()  # unlike a poll, this fails when the broker is gone
                self.outage, probe_at = None, time.monotonic() + _PROBE_EVERY_S
            elif reader.poll(_POLL_S):
                while reader.poll(0.02) and not self.stopping.is_set():
                    pass  # of a backlog, only the last `current` matters
            wanted = _identify_current(reader.catalog)
            if wanted != self._handled:
                self._take_current(reader)
                self._handled = wanted
            self._start_from_disk()

    def _take_current(self, reader: ModelReader) -> None:
        number = reader.catalog.current
        if number is None:
            self.refusal = "no version has been published"
            return
        manifest = reader.catalog.manifests.get(number)
        self.refusal = None
        if self._previous and self._previous.manifest == manifest:
            self._serve(self._previous)
        try:
            version = reader.fetch(number)
            if not self._serving or self._serving.manifest != version.manifest:
                self._previous = None  # never three versions in memory
                self._serve(Scorer(version))
        except VersionError as error:
            self.refusal = f"version {number} was refused: {error}"
            _log.error("%s", self.refusal)
        else:
            self._save(version)

    def _serve(self, scorer: Scorer) -> None:
        self._previous, self._serving = self._serving, scorer
        self._swap(scorer)
        _log.info("Serving version %d", scorer.manifest.version)

    def _save(self, version: Version) -> None:
        try:
            if self._last_good:
                self._last_good.save(version)
        except OSError as error:
            _log.warning("Version %d is not kept on disk: %s", version.manifest.version, error)

    def _start_from_disk(self) -> None:
        """Only when the topic has nothing to offer: what is on disk may have been rolled back."""
        if self._serving or self._disk_tried or not self._last_good:
            return
        self._disk_tried = True
        try:
            if version := self._last_good.read():
                self._serve(Scorer(version))
        except VersionError as error:
            _log.warning("%s was refused: %s", self._last_good.path, error)


def _identify_current(catalog: Catalog) -> object:
    """Changes when `current` moves or its version is written again, so a refusal is tried anew."""
    number = catalog.current
    if number is None:
        return None
    chunks = dict(catalog.chunk_offsets.get(number, {}))
    return number, catalog.manifests.get(number), catalog.unreadable.get(number), chunks

"""The thread that keeps a bidder on the model topic's current version, canary and experiment."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bidloop.bidder.following import Following
from bidloop.bidder.scoring.deployment import Deployment
from bidloop.bidder.scoring.last_good import LastGood
from bidloop.bidder.scoring.scorer import Scorer
from bidloop_contract.kafka.model_topic import Catalog, ModelReader
from bidloop_contract.models.manifest import VersionError

_TIMEOUT_S = 5.0
_POLL_S = 1.0
_PROBE_EVERY_S = 10.0

_log = logging.getLogger("bidloop.bidder")


class Follower(Following):
    """Hands each checked deployment to `swap`. Whatever fails, it notes why and tries again."""

    def __init__(
        self,
        topic: str,
        client: Mapping[str, Any],
        last_good: LastGood | None,
        swap: Callable[[Deployment], None],
    ) -> None:
        super().__init__(topic, self._read, self._fall_back)
        self.refusal: str | None = None
        self.trial_refusal: str | None = None
        self._topic, self._client, self._last_good, self._swap = topic, client, last_good, swap
        self._deployed: Deployment | None = None
        self._previous: Scorer | None = None  # kept loaded, so that a rollback takes no download
        self._handled = self._trials_handled = object()
        self._disk_tried = False

    def _read(self) -> None:
        with ModelReader(self._topic, self._client, _TIMEOUT_S) as reader:
            self._keep_up(reader)

    def _fall_back(self) -> None:
        self._change(canary=None)  # its rollback could not reach us
        self._trials_handled = object()
        self._start_from_disk()

    def _keep_up(self, reader: ModelReader) -> None:
        probe_at, catalog = 0.0, reader.catalog
        while not self.stopping.is_set():
            if time.monotonic() >= probe_at:
                reader.catch_up()  # unlike a poll, this fails when the broker is gone
                self.outage, probe_at = None, time.monotonic() + _PROBE_EVERY_S
            elif reader.poll(_POLL_S):
                while reader.poll(0.02) and not self.stopping.is_set():
                    pass  # of a backlog, only the last `current` matters
            if self._deployed and self._deployed.canary not in (None, catalog.on_trial):
                self._change(canary=None)  # before any download
            wanted = _identify(catalog, catalog.current)
            if wanted != self._handled:
                self._take_current(reader)
                self._handled = wanted
            self._start_from_disk()
            named = [_identify(catalog, number) for number in sorted(catalog.named)]
            trials = catalog.on_trial, catalog.experiment, catalog.experiment_problem, named
            if self._deployed and trials != self._trials_handled:
                self._take_trials(reader)
                self._trials_handled = trials

    def _take_current(self, reader: ModelReader) -> None:
        number = reader.catalog.current
        if number is None:
            self.refusal = "no version has been published"
            return
        self.refusal = None
        if loaded := self._loaded(reader.catalog, number):
            self._serve(loaded, reader.catalog)
        try:
            version = reader.fetch(number)
            if not self._deployed or self._deployed.current.manifest != version.manifest:
                self._previous = None  # never three versions in memory
                self._serve(Scorer(version), reader.catalog)
        except VersionError as error:
            self.refusal = f"version {number} was refused: {error}"
            _log.error("%s", self.refusal)
        else:
            with self._on_disk() as disk:
                if disk:
                    disk.save(version)

    def _take_trials(self, reader: ModelReader) -> None:
        catalog, others, refusal = reader.catalog, {}, reader.catalog.experiment_problem
        in_cells = catalog.experiment.versions if catalog.experiment else set()
        for number in sorted(catalog.named):
            try:
                version = reader.fetch(number)
                others[number] = self._loaded(catalog, number) or Scorer(version)
            except VersionError as error:
                refusal = f"version {number} was refused: {error}"
                _log.error("%s", refusal)
                continue
            with self._on_disk() as disk:
                if disk and number in in_cells:
                    disk.of_cell(number).save(version)
        if catalog.experiment_problem and self._deployed:  # go on with the last that was read
            others = {**self._deployed.others, **others}
            self._change(others=others, canary=catalog.on_trial)
        else:
            self._change(others=others, canary=catalog.on_trial, experiment=catalog.experiment)
            with self._on_disk() as disk:
                if disk:
                    disk.save_experiment(catalog.experiment)
        self.trial_refusal = refusal

    def _loaded(self, catalog: Catalog, number: int) -> Scorer | None:
        held = [self._deployed.current, *self._deployed.others.values()] if self._deployed else []
        manifest = catalog.manifests.get(number)
        return next((s for s in (*held, self._previous) if s and s.manifest == manifest), None)

    def _serve(self, scorer: Scorer, catalog: Catalog) -> None:
        if self._deployed is None:
            self._deployed = Deployment(scorer, experiment=catalog.experiment)
            if catalog.named:
                return  # the very first request must find its cell's version loaded
        elif scorer is not self._deployed.current:
            self._previous = self._deployed.current
        self._change(current=scorer)
        _log.info("Serving version %d", scorer.manifest.version)

    def _change(self, **parts: Any) -> None:
        if self._deployed:
            self._deployed = replace(self._deployed, **parts)
            self._swap(self._deployed)

    @contextmanager
    def _on_disk(self) -> Iterator[LastGood | None]:
        try:
            yield self._last_good
        except OSError as error:
            _log.warning("What is in service is not kept on disk: %s", error)

    def _start_from_disk(self) -> None:
        """Only when the topic has nothing to offer: what is on disk may have been rolled back."""
        if self._deployed or self._disk_tried or not self._last_good:
            return
        self._disk_tried = True
        try:
            if version := self._last_good.read():
                experiment = self._last_good.read_experiment()
                self._deployed = Deployment.of(version, experiment, self._last_good.read_cell)
                self._change()
                _log.info("Serving version %d from disk", version.manifest.version)
        except VersionError as error:
            _log.warning("%s was refused: %s", self._last_good.path, error)


def _identify(catalog: Catalog, number: int | None) -> object:
    """Changes when a version is written again, so that a refusal is tried anew."""
    if number is None:
        return None
    chunks = dict(catalog.chunk_offsets.get(number, {}))
    return number, catalog.manifests.get(number), catalog.unreadable.get(number), chunks

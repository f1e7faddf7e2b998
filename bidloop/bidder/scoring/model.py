"""The model as a bidder holds it."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bidloop.bidder.following import servers_of
from bidloop.bidder.scoring.deployment import Assignment, Deployment
from bidloop.bidder.scoring.last_good import LastGood, default_folder
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scorer, Scores
from bidloop_contract.models.experiment import Experiment
from bidloop_contract.models.manifest import Manifest, Version, VersionError, find_version

if TYPE_CHECKING:
    from bidloop.bidder.scoring.follower import Follower


class NoVersionError(RuntimeError):
    """There is no version yet, neither from the topic nor from disk."""


class Model:
    """Scores rows with the version in service. Make one with `load` or `follow`.

    Any number of threads may share it. A call never waits for a swap, and never mixes versions.

    Examples
    --------
    >>> model = Model.load("out")  # a backtest's folder. Live, Model.follow("127.0.0.1:9092")
    >>> scores = model.score([{"campaign": "shoes"}, {"campaign": "hats"}], shared={"site": "news"})
    >>> scores.p_click.shape, model.version
    ((2,), 1)
    """

    def __init__(self) -> None:
        self.missing_fields: Counter[str] = Counter()
        """By field, the rows that misspelt it, or lacked what training nearly always had."""
        self._scorer: Scorer | None = None
        self._deployment: Deployment | None = None
        self._follower: Follower | None = None
        self._ready = threading.Event()

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """The version in a folder, checked. Of a folder of versions, the newest.

        The versions that an experiment's cells name are looked for beside it.
        """
        model, version = cls(), Version.read(Path(folder))
        beside, experiment = find_version(Path(folder)).parent, version.manifest.experiment
        try:
            model._swap(Deployment.of(version, experiment, lambda n: Version.read(beside / str(n))))
        except VersionError as error:
            raise VersionError(f"{folder}: {error}.") from None
        return model

    @classmethod
    def follow(
        cls,
        brokers: str | Sequence[str],
        prefix: str = "bidloop",
        *,
        cache: str | PathLike[str] | bool = True,
        wait_s: float = 60.0,
        client: Mapping[str, Any] | None = None,
    ) -> Self:
        """Follow the topic `<prefix>.models` in a background thread, until `close`.

        It waits `wait_s` for a first version and then raises `NoVersionError`. With 0 it returns
        at once: see `ready` and `wait`. `cache` is the folder for the last good version: True
        for the user's cache folder, False for none. `client` holds further options for
        kafka-python's consumer, such as TLS and SASL. Call this after any fork.
        """
        from bidloop.bidder.scoring.follower import Follower  # `load` needs no Kafka client

        servers = servers_of(brokers)
        topic, last_good = f"{prefix}.models", None
        if cache is not False:
            last_good = LastGood(default_folder(servers) if cache is True else Path(cache), topic)
        model = cls()
        options = {**(client or {}), "bootstrap_servers": servers}
        model._follower = Follower(topic, options, last_good, model._swap)
        model._follower.start()
        if wait_s and not model.wait(wait_s):
            problem = model.problem
            model.close()
            raise NoVersionError(f"No version came within {wait_s:g} s: {problem}")
        return model

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        """Score dicts of raw field values. A field that a row lacks comes from `shared`.

        So one request against many ads is `score(ads, shared=request)`. The key "time" is the
        moment of the bid, by default now. Raises `RowError` for a value of the wrong type.
        """
        scorer = self._scorer or self.scorer
        return scorer.run(scorer.encoder.encode(rows, shared))

    def assign(self, auction: str, user: str | None = None, at: float | None = None) -> Assignment:
        """The cell, and the version to score with, under any experiment and canary.

        `score` knows of neither. `at` is in epoch seconds, and by default now.
        """
        if self._deployment is None:
            raise NoVersionError(f"There is no version yet: {self.problem}")
        return self._deployment.assign(auction, user, at)

    @property
    def experiment(self) -> Experiment | None:
        return self._deployment.experiment if self._deployment else None

    @property
    def scorer(self) -> Scorer:
        """The version in service at this moment, for several calls that must share one."""
        if self._scorer is None:
            raise NoVersionError(f"There is no version yet: {self.problem}")
        return self._scorer

    @property
    def ready(self) -> bool:
        """Whether there is a version to score with. Once true, it stays true."""
        return self._scorer is not None

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until `ready`, and return it."""
        return self._ready.wait(seconds)

    @property
    def manifest(self) -> Manifest:
        return self.scorer.manifest

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def age(self) -> timedelta:
        """The time since the newest event that the version learned from."""
        return datetime.now(UTC) - self.manifest.trained_until_time()

    @property
    def problem(self) -> str | None:
        """Why this may not be the topic's current version, or None if all is well."""
        follower = self._follower
        if follower and not follower.is_alive():
            return "the topic is no longer followed, after close() or a fork"
        if follower and (trouble := follower.outage or follower.refusal or follower.trial_refusal):
            return trouble
        return self._deployment.problem if self._deployment else "the first version is being loaded"

    def close(self) -> None:
        """Stop following. The version in service can still score."""
        if self._follower:
            self._follower.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _swap(self, deployment: Deployment) -> None:
        for scorer in (deployment.current, *deployment.others.values()):
            scorer.encoder.gaps.counts = self.missing_fields
        self._deployment = deployment  # each call reads one of these once, so it needs no lock
        self._scorer = deployment.current
        self._ready.set()

"""The profiles that a bidder holds: its share of the topic, on its own disk."""

import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, Self

from bidloop.bidder.following import Following, servers_of
from bidloop.bidder.profile import Profile
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms, share_of
from bidloop_contract.profiles.record import decode, record_type
from bidloop_contract.profiles.topic import ABOUT_KEY, FORMAT, About


class WrongShardError(LookupError):
    """Another server has this user."""


def shard_of(user: str | int, shards: int, key: str | None = None) -> int:
    """Which of `shards` servers has a user. `key` is by default that of BIDLOOP_USER_KEY."""
    if shards < 1:
        raise ValueError("shards must be at least 1")
    return share_of(_pseudonyms(key).of(str(user)), shards)


class Profiles:
    """Users' profiles, on the bidder's own disk. Make one with `follow`. Threads may share it.

    It reads the topic anew at each start, into a folder that `close` removes. So nobody who was
    forgotten in the meantime stays behind.

    Parameters
    ----------
    shard, shards
        It holds the users that `shard_of` gives to this one of so many servers.
    folder
        Where it keeps them. By default, the temporary folder.
    key
        The secret of the pseudonyms. By default, BIDLOOP_USER_KEY.

    Examples
    --------
    >>> with Profiles.follow("127.0.0.1:9092", key="the service's secret", wait_s=0) as profiles:
    ...     profiles.get("user-1").has("loyal")
    False
    """

    def __init__(
        self,
        shard: int = 0,
        shards: int = 1,
        folder: str | PathLike[str] | None = None,
        key: str | None = None,
    ) -> None:
        from bidloop_contract.store import Store  # RocksDB is only for those who use profiles

        if not 0 <= shard < shards:
            raise ValueError(f"shard must be from 0 to shards − 1, and not {shard} of {shards}")
        self.shard, self.shards, self._pseudonyms = shard, shards, _pseudonyms(key)
        self.settings: HistorySettings | None = None
        self.failing = False
        """The last attempt to read the topic failed."""
        self.clocks: dict[int, int | None] = {}
        """By partition, the time up to which its profiles hold all activity, in microseconds."""
        self._folder = tempfile.TemporaryDirectory(prefix="bidloop-profiles-", dir=folder)
        self._store = Store(self._folder.name, random_reads=True)
        self._ready, self._is_current = threading.Event(), False
        self._following: Following | None = None
        self._history: object = None

    @classmethod
    def follow(
        cls,
        brokers: str | Sequence[str],
        prefix: str = "bidloop",
        *,
        shard: int = 0,
        shards: int = 1,
        folder: str | PathLike[str] | None = None,
        key: str | None = None,
        wait_s: float = 60.0,
        client: Mapping[str, Any] | None = None,
    ) -> Self:
        """Follow `<prefix>.profiles` in a background thread, until `close`.

        It waits `wait_s` to catch up and then raises `TimeoutError`. With 0 it returns at once.
        `folder` is where it keeps them, by default the temporary one. `client` is as for `Model`.
        """
        profiles, topic = cls(shard, shards, folder, key), f"{prefix}.profiles"
        options = {**(client or {}), "bootstrap_servers": servers_of(brokers)}
        profiles._following = Following(topic, partial(profiles._read, topic, options, {}))
        profiles._following.start()
        if wait_s and not profiles.wait(wait_s):
            profiles.close()
            raise TimeoutError(f"The profiles did not come in {wait_s:g} s: {profiles.problem}")
        return profiles

    @property
    def ready(self) -> bool:
        """Whether it has caught up once. Until then, users look newer than they are."""
        return self._ready.is_set()

    @property
    def problem(self) -> str | None:
        """Why the profiles may be missing or stale, or None if all is well."""
        outage = self._following.outage if self._following else None
        return outage or (None if self._is_current else "the profiles are being read")

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until `ready`, and return it."""
        return self._ready.wait(seconds)

    def get(self, user: str | int | None) -> Profile:
        """An empty profile for None, which is what to pass without consent, and for a stranger."""
        settings, stored = self.settings, None
        if user is not None and user != "":
            pseudonym = self._pseudonyms.of(str(user))
            if (shard := share_of(pseudonym, self.shards)) != self.shard:
                raise WrongShardError(f"shard {shard} of {self.shards} has this user")
            stored = self._store.committed(pseudonym.to_bytes(8))
        if settings is None:
            return Profile(None, decode([None], record_type(1)), 0)
        return Profile(settings, decode([stored], record_type(len(settings.horizons))), time.time())

    def stored(self) -> Iterator[tuple[bytes, bytes]]:
        """Every record that it holds, with its key, as on the topic."""
        return self._store.scan(b"")

    def take(self, records: Iterable[tuple[int, bytes | None, bytes | None]]) -> None:
        """Records of the topic, each as its partition, key and value."""
        for partition, key, value in records:
            if key == ABOUT_KEY and value:
                self._take_about(partition, About.model_validate_json(value))
            elif key and len(key) == 8 and share_of(int.from_bytes(key), self.shards) == self.shard:
                if value:
                    self._store.put(key, value)
                else:
                    self._store.delete(key)
        self._store.commit()

    def close(self) -> None:
        if self._following:
            self._following.stop()
        self._store.close()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_about(self, partition: int, about: About) -> None:
        if about.format != FORMAT:
            raise InputError(f"they have format {about.format}. Upgrade bidloop here")
        if about.key != self._pseudonyms.check:
            raise InputError(f"they were made with another {KEY_VARIABLE} than this one")
        if about.history != self._history:
            self.settings, self._history = HistorySettings(**about.history), about.history
        self.clocks[partition] = about.clock

    def _read(self, topic: str, client: Mapping[str, Any], offsets: dict[int, int]) -> None:
        from bidloop_contract.profiles.reader import ProfileReader

        assert self._following
        try:
            with ProfileReader(topic, client, self.shard, self.shards, offsets) as reader:
                while not self._following.stopping.is_set():
                    self.take(reader.poll())
                    offsets |= reader.offsets()
                    self.failing, self._following.outage = False, None
                    if self.settings and reader.has_caught_up(offsets):
                        self._is_current = True
                        self._ready.set()
        except Exception:
            self.failing, self._is_current = True, False
            raise


def _pseudonyms(key: str | None) -> Pseudonyms:
    return Pseudonyms.from_environment() if key is None else Pseudonyms(key)

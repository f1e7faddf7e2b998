"""All profiles of a service or of a config's logs, a batch at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from agents.profiler.identity.links import Links
from agents.profiler.stage import Profiler
from bidloop.audiences.forgotten import read_forgotten
from bidloop.backtests.user_logs import UserLogs
from bidloop.bidder.profiles import Profiles
from bidloop.cli.console import progress_bar, warn
from bidloop.config import Config
from bidloop_contract.arrays import Array
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.durations import SECOND
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from bidloop_contract.profiles.reading import Reading
from bidloop_contract.profiles.record import decode, record_type
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.files import open_logs

_BATCH = 1 << 14


@dataclass(frozen=True)
class People:
    users: Array
    records: Array
    reading: Reading


@dataclass(frozen=True)
class Population:
    """It can be read any number of times. The expired and the forgotten are left out."""

    settings: HistorySettings
    stored: Callable[[], Iterable[tuple[bytes, bytes]]]
    clock: int
    forgotten: Array

    def __iter__(self) -> Iterator[People]:
        stored, record = iter(self.stored()), record_type(len(self.settings.horizons))
        while batch := dict(islice(stored, _BATCH)):
            users = np.frombuffer(b"".join(batch), ">u8").astype(np.uint64)
            records = decode(list(batch.values()), record)
            kept = self.people(users, records).reading.known & ~np.isin(users, self.forgotten)
            yield self.people(users[kept], records[kept])

    def people(self, users: Array, records: Array) -> People:
        return People(users, records, Reading(self.settings, records, self.clock // SECOND))


def history_of(config: Config) -> HistorySettings:
    if history := config.plan().history:
        return history
    raise InputError("The config has no [history] table, so there are no profiles. Add one.")


@contextmanager
def population_of_logs(config: Config) -> Iterator[Population]:
    """As they stand at the end of the logs."""
    settings, end = history_of(config), 0
    forgotten = read_forgotten(settings.audiences, Pseudonyms.from_environment())
    # Only the profiles are wanted, and no features.
    lean = config.model_copy(update={"history": settings.model_copy(update={"logged": True})})
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs, folder = open_logs(config, Path(scratch)), Path(scratch, "profiles")
        with progress_bar("Profiling") as progress:
            for piece in UserLogs(lean, logs, folder):
                end = piece.until or end
                progress(piece.progress)
        for warning in logs.warnings:
            warn(warning)
        with Store(folder) as store:
            state = ProfileStore(store)
            profiler = Profiler(settings, state, Links(state) if config.identity else None)
            yield Population(settings, partial(profiler.all_shared, end), end, forgotten)


@contextmanager
def population_of_service(config: Config) -> Iterator[Population]:
    settings, kafka = history_of(config), config.kafka
    forgotten = read_forgotten(settings.audiences, Pseudonyms.from_environment())
    with Profiles.follow(
        kafka.brokers, kafka.prefix, wait_s=0, client=kafka.client_options()
    ) as all_:
        while not all_.wait(1):
            if all_.failing:
                raise ConnectionError(all_.problem)
        clocks = [clock for clock in all_.clocks.values() if clock is not None]
        if not clocks:
            raise InputError("The profilers have seen no activity yet. See `bidloop status`.")
        yield Population(settings, all_.stored, max(clocks), forgotten)

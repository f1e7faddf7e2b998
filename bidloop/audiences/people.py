"""Who is who: the links of a config's logs as they stand at the end, or those of its service."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from agents.profiler.identity.links import CERTAIN, Links, Person, person_at
from agents.profiler.identity.live import LINK_KEY
from bidloop.backtests.user_logs import UserLogs
from bidloop.cli.console import progress_bar, warn
from bidloop.config import Config
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster, explained
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from bidloop_contract.profiles.topic import ABOUT_KEY, About
from bidloop_contract.store import Store
from state.profiles import LINKS, ProfileStore
from streams.files import open_logs
from streams.kafka.reports import ProfilerReport, read_own_reports

_SCHEMA = {"device": pl.UInt64, "person": pl.UInt64, "confidence": pl.Float64, "login": pl.UInt64}


def read_people(config: Config, *, live: bool) -> tuple[pl.DataFrame, Mapping[str, Any]]:
    """A row for each device that has a link or a login, and what logins say of the precision.

    A person is named after one of its devices. `login` is 0 unless the device has it for certain.
    """
    if not config.identity:
        raise InputError("The config has no [identity] table, so there are no links. Add one.")
    return _of_service(config) if live else _of_logs(config)


def linked(people: pl.DataFrame) -> pl.DataFrame:
    return people.filter(pl.len().over("person") > 1)


def _of_logs(config: Config) -> tuple[pl.DataFrame, Mapping[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs, folder, end = open_logs(config, Path(scratch)), Path(scratch, "links"), 0
        prepared = UserLogs(config, logs, folder, profiles=False)
        with progress_bar("Linking") as progress:
            for piece in prepared:
                end = piece.until or end
                progress(piece.progress)
        for warning in logs.warnings:
            warn(warning)
        assert prepared.linker
        with Store(folder) as store:
            links = Links(state := ProfileStore(store))
            persons = ((own, links.person(own, end)) for own in state.pseudonyms(LINKS))
            return _table(persons), prepared.linker.summary()


def _of_service(config: Config) -> tuple[pl.DataFrame, Mapping[str, Any]]:
    records: dict[bytes, bytes | None] = {}
    with explained(config.kafka), Cluster(config.kafka) as cluster:
        for partition in cluster.partitions(config.kafka.topic("profiles")):
            for record in cluster.read_all(partition):
                if record.key == ABOUT_KEY or record.key.startswith(LINK_KEY):
                    records[record.key] = record.value
        if not (about := records.pop(ABOUT_KEY, None)):
            raise InputError("No profiler has run yet. Start `bidloop run` first.")
        report = read_own_reports(cluster, ProfilerReport)[0] or ProfilerReport()
    if About.model_validate_json(about).key != Pseudonyms.from_environment().check:
        raise InputError(f"The service has another {KEY_VARIABLE}. Nothing was done.")

    def persons() -> Iterator[tuple[int, Person]]:
        for key, value in records.items():
            if value and len(key) == len(LINK_KEY) + 8:
                device, person = int.from_bytes(key[-8:]), msgspec.json.decode(value, type=Person)
                yield device, person_at([person], device, report.clock or 0)

    return _table(persons()), report.identity or {}


def _table(persons: Iterable[tuple[int, Person]]) -> pl.DataFrame:
    """A device is as sure as its best link, and a link as the less sure of its two devices."""

    def row(device: int, person: Person) -> tuple[int, int, float, int]:
        own = person.members[device].confidence
        best = max((m.confidence for d, m in person.members.items() if d != device), default=own)
        return device, min(person.members), min(own, best), person.login * (own == CERTAIN)

    rows = (row(device, person) for device, person in persons if person.members)
    return pl.DataFrame(rows, _SCHEMA, orient="row").sort("person", "device")

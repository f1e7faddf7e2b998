"""Small logs with users, written as a timeline, and the command line to try them with."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from click.testing import CliRunner

from bidloop.audiences.population import population_of_logs
from bidloop.backtests.user_logs import UserLogs
from bidloop.cli import cli
from bidloop.config import parse_config
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.record import decode, record_type
from streams.files import open_logs
from tests.support.timeline import moment

KEY = "a made-up key for the tests"
_COLUMNS = {
    Kind.IMPRESSION: ["id", "time", "received", "user", "campaign", "vertical", "country"],
    Kind.CLICK: ["id", "time", "received"],
    Kind.CONVERSION: ["id", "time", "received", "user", "campaign", "value"],
}


def shown(when, id, user="ann", campaign="shoes", vertical="fashion", **fields):
    fields |= {"user": user, "campaign": campaign, "vertical": vertical}
    return _event(Kind.IMPRESSION, when, id, fields)


def clicked(when, id, **fields):
    return _event(Kind.CLICK, when, id, fields)


def bought(when, id=None, **fields):
    return _event(Kind.CONVERSION, when, id, fields)


def _event(kind, when, id, fields):
    received = moment(fields.pop("arrives", when))
    return kind, {"id": id, "time": moment(when), "received": received, **fields}


def frames_of(events):
    frames = {}
    for kind, columns in _COLUMNS.items():
        rows = [dict.fromkeys(columns) | row for own, row in events if own == kind]
        frames[kind] = pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.String})
    return {kind: frame for kind, frame in frames.items() if len(frame)}


def config_for(events, folder=Path(), **tables):
    logs = {f"{kind}s": {} for kind in (Kind.IMPRESSION, Kind.CLICK, *frames_of(events))}
    logs["impressions"] = {"features": ["vertical", "country"]}
    return parse_config(logs | tables, folder=folder)


def prepared(*events, folder=Path(), **tables):
    """Each kind's events after attribution and enrichment."""
    events = (*events, shown("0s", "first", user=None), clicked("0s", "first"))
    config = config_for(events, folder, **tables)
    with tempfile.TemporaryDirectory() as scratch:
        pieces = list(UserLogs(config, open_logs(config, Path(scratch), frames=frames_of(events))))
    return {
        kind: pl.concat([p.frames[kind] for p in pieces if kind in p.frames], how="diagonal")
        for kind in frames_of(events)
    }


def history_of(id, *events, folder=Path(), join=None, **history):
    """The history features of one impression, without their prefix and without the unknown."""
    impressions = prepared(*events, folder=folder, join=join or {}, history=history)
    row = impressions[Kind.IMPRESSION].row(by_predicate=pl.col("id") == id, named=True)
    return {
        name.removeprefix("features.history."): value
        for name, value in row.items()
        if name.startswith("features.history.") and value not in (None, [])
    }


def bidloop(*words, **options):
    """Standard output. Errors are raised."""
    done = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False, **options)
    assert done.exit_code == 0, done.output
    return done.stdout


def files_holding(folder, text):
    return [p for p in Path(folder).rglob("*") if p.is_file() and text in p.read_bytes()]


def published(loop):
    """Every value that each user's profile has had."""
    values = {}
    for record in loop.read("profiles"):
        if len(record.key) == 8:
            values.setdefault(record.key, []).append(record.value)
    return values


def assert_profiles_are_those_of_the_logs(loop):
    with population_of_logs(loop.config) as population:
        expected = dict(population.stored())
    latest = {user: values[-1] for user, values in published(loop).items() if values[-1]}
    assert latest.keys() == expected.keys() and len(latest) > 150
    live, batch = (decode([own[u] for u in expected], record_type(3)) for own in (latest, expected))
    assert np.allclose(live["totals"], batch["totals"], rtol=1e-4, atol=2e-3)
    assert all(np.array_equal(live[name], batch[name]) for name in ("updated", "last", "recent"))

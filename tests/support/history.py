"""Small logs with users, written as a timeline, and the command line to try them with."""

import tempfile
from pathlib import Path

import polars as pl
from click.testing import CliRunner

from bidloop.backtests.user_logs import UserLogs
from bidloop.cli import cli
from bidloop.config import parse_config
from bidloop_contract.events.kinds import Kind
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

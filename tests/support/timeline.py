"""Events written as a timeline, and the stages driven over them without files or Kafka."""

import tempfile

import numpy as np
import polars as pl

from agents.joiner.stage import Joiner
from agents.plan import Plan
from bidloop_contract.config.goals import Goal, Goals
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import DAY, parse_duration
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.store import Store
from streams.examples import Examples
from streams.frames import EVENT_SCHEMA, feature_schema

ORIGIN = 20_000 * DAY
NAMES = FeatureNames(categorical=("site",))
SCHEMA = dict(EVENT_SCHEMA) | feature_schema(NAMES)


def impression(id, site="news", **fields):
    return {"kind": Kind.IMPRESSION, "id": id, "features.site": site, **fields}


def click(id, site=None, **fields):
    features = {"features.site": site, "has_features": site is not None}
    return {"kind": Kind.CLICK, "id": id, **features, **fields}


def conversion(id, **fields):
    return {"kind": Kind.CONVERSION, "id": id, **fields}


def at(received, event, happened=None):
    return event | {"received": moment(received), "time": moment(happened or received)}


def moment(since_origin):
    return ORIGIN + parse_duration(since_origin)


def plan_of(kinds=tuple(Kind), goals=None, **join):
    tables = {name: Goal(**table) for name, table in (goals or {}).items()}
    join = JoinSettings(**join)
    return Plan.of(kinds, NAMES, join=join, goals=Goals.of(join, tables))


def push(joiner, events):
    for kind in Kind:
        if rows := [event for event in events if event["kind"] == kind]:
            joiner.push(kind, pl.DataFrame(rows, schema=SCHEMA))


def set_watermark(joiner, until):
    for kind in joiner.watermarks:
        joiner.set_watermark(kind, until)


def join(*events, until, **settings):
    """The examples and the counts, once the clock has reached `until`."""
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        joiner = Joiner(plan_of(**settings).joining, store, keep_ids=True)
        push(joiner, events)
        set_watermark(joiner, moment(until))
        return joiner.advance().examples, joiner.counts.to_json()


def as_rows(parts):
    """Examples as comparable tuples, without the columns that only a backtest keeps."""
    examples = Examples.concat(parts)
    columns = {name: np.array([*map(str, a.tolist())]) for name, a in examples.arrays().items()}
    del columns["id"]
    return list(zip(*(column.tolist() for column in columns.values()), strict=True))

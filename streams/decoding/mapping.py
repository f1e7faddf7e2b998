"""From a log's own columns to a frame of events. Files and topics share this one mapping."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import Kind, feature_column
from streams.decoding.fields import FieldReader, Rows
from streams.decoding.layout import OUTCOMES, ColumnMapping
from streams.decoding.times import NO_TIME
from streams.frames import Reason

_AHEAD = "lies more than a day in the future"


@dataclass
class Mapped:
    frame: pl.DataFrame
    """The events, each with its `position`, and with the times of its outcomes if it has any."""
    rejected: list[tuple[int, Kind, Reason, str]]
    filtered: int
    """Rows that `only` or `skip` left out."""
    notes: list[str]
    """What was read in a way that the user may not expect."""


def map_rows(rows: Rows, layout: ColumnMapping, now: int | Array) -> Mapped:
    """`now` is the start of the backtest, or each record's own time in Kafka."""
    reading = FieldReader(rows, layout, now)
    kind = layout.kind
    events = reading.ids() | reading.fields() | reading.trial() | reading.features()
    times = reading.times()
    outcomes = reading.outcomes(times.get("time"))

    chosen = reading.chosen()
    keep = chosen.copy()
    keep[list(reading.problems)] = False
    at = rows.positions
    rejected = [(position, kind, Reason.INVALID, problem) for position, problem in rows.broken]
    rejected += [
        (int(at[row]), kind, Reason.INVALID, problem)
        for row, problem in reading.problems.items()
        if chosen[row]
    ]
    for name, micros in (times | outcomes).items():
        ahead = np.flatnonzero(keep & (micros > now + DAY))
        problem = f'column "{layout.columns.get(name, name)}" {_AHEAD}'
        of_kind = OUTCOMES[name][1] if name in outcomes else kind
        rejected += [(position, of_kind, Reason.FUTURE, problem) for position in at[ahead].tolist()]
        if name in outcomes:
            micros[ahead] = NO_TIME
        else:
            keep[ahead] = False

    arrays = times | outcomes | {"position": at}
    frame = pl.DataFrame(events | {name: pl.Series(array) for name, array in arrays.items()})
    if kind is Kind.CLICK:
        frame = frame.with_columns(has_features=_has_features(frame, layout))
    if not keep.all():
        frame = frame.filter(keep)
        if keep.mean() < 0.5:  # copied, or these few would keep their whole block in memory
            frame = frame.with_columns(pl.col(pl.String) + "")
    return Mapped(
        frame,
        sorted(rejected),
        int(len(chosen) - chosen.sum()),
        reading.notes,
    )


def arrivals(rows: Rows, layout: ColumnMapping, now: int) -> Array:
    """When the chosen rows arrived, from their times and filters alone. Some may be bad rows."""
    reading = FieldReader(rows, layout, now)
    received = reading.time_of("received")
    if (received == NO_TIME).any():
        received = np.where(received == NO_TIME, reading.time_of("time"), received)
    chosen: Array = received[reading.chosen() & (received != NO_TIME) & (received <= now + DAY)]
    return chosen


def _has_features(frame: pl.DataFrame, layout: ColumnMapping) -> pl.Expr:
    if layout.stands_alone:
        return pl.lit(True)
    present = [pl.lit(False)]
    for name, dtype in frame.schema.items():
        if name.startswith(feature_column("")) and frame[name].null_count() < len(frame):
            column = pl.col(name)
            if dtype == pl.String:
                present.append(column != "")
            else:
                present.append(column.list.len() > 0 if dtype == pl.List else column.is_not_null())
    return pl.any_horizontal(present).fill_null(False)

"""The Parquet files of a backtest: predictions as they were made, and labels as they closed."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from agents.learner.prediction_log import prediction_columns
from agents.learner.steps import Entries, Work
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead, Goals
from online_models.teacher import HEADS
from streams.columns import order_of

_ROW_GROUP = 1 << 17
_UNORDERED = "id", "key"
"""Their least and greatest value help no reader."""
_CAMPAIGN = pa.dictionary(pa.int32(), pa.string())
_CLOSED = [("key", pa.uint64()), ("scored_at", pa.int64()), ("campaign", _CAMPAIGN)]


def _floats(*names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.float32()) for name in names]


class _Table:
    """Gathers columns into row groups, which a thread writes.

    NaN, and −1 in a small integer, are written as null.
    """

    def __init__(
        self, path: Path, fields: list[tuple[str, pa.DataType]], logged: Mapping[str, int]
    ) -> None:
        """`logged` says where the prediction log has those of the fields that come from it."""
        self._logged = logged
        path.parent.mkdir(exist_ok=True)
        self._schema = pa.schema(fields)
        self._writer = pq.ParquetWriter(
            path,
            self._schema,
            use_dictionary=["campaign"],
            compression="none",
            write_statistics=[name for name, _ in fields if name not in _UNORDERED],
            write_batch_size=_ROW_GROUP // 8,
        )
        self._thread = ThreadPoolExecutor(1, "parquet")
        self._writing: Future[None] | None = None
        self._parts: list[Mapping[str, Array]] = []
        self._rows = 0
        self.campaigns: dict[str, int] = {}
        """The number that stands for each name in the `campaign` column, until it is written."""

    def add(self, columns: Mapping[str, Array]) -> None:
        self._parts.append(columns)
        self._rows += len(next(iter(columns.values())))
        if self._rows >= _ROW_GROUP:
            self._flush()

    def close(self) -> None:
        with self._writer, self._thread:
            self._flush()
            self._wait()

    def _flush(self) -> None:
        if self._rows:
            self._wait()
            self._writing = self._thread.submit(self._write, self._parts, self.campaigns)
        self._parts, self._rows, self.campaigns = [], 0, {}

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, parts: list[Mapping[str, Array]], campaigns: Iterable[str]) -> None:
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        logged = columns.pop("predictions").T[list(self._logged.values())]
        columns |= zip(self._logged, np.ascontiguousarray(logged), strict=True)
        arrays = [_array(columns[field.name], field.type, campaigns) for field in self._schema]
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema))


def _array(column: Array, kind: pa.DataType, campaigns: Iterable[str] = ()) -> pa.Array:
    """By way of polars, since `pyarrow.array` imports pandas, which takes a second."""
    if kind == _CAMPAIGN:
        names = pl.Series(list(campaigns), dtype=pl.String).to_arrow().cast(pa.string())
        return pa.DictionaryArray.from_arrays(_array(column, pa.int32()), names)
    if kind == pa.string():
        values = pl.Series(column.tolist(), dtype=pl.Binary)
    else:
        values = pl.Series(column, nan_to_null=True)
    if kind in (pa.int8(), pa.int32()):
        values = values.set(values < 0, None)
    return values.to_arrow().cast(kind)


class Tables:
    def __init__(self, out: Path, goals: Goals, timed: bool) -> None:
        time = pa.timestamp("us", "UTC") if timed else pa.int64()
        logged = {name: at for at, name in enumerate(prediction_columns(goals))}
        served = [f"served_{name}" for name in goals.outputs]
        made = [*_floats(*goals.outputs), ("served_version", pa.int32()), *_floats(*served)]
        self._predictions = _Table(
            out / "predictions.parquet",
            [("id", pa.string()), ("time", time), *made],
            {name: logged[name] for name in (*goals.outputs, *served)},
        )

        def outcomes(name: str, labels: list[tuple[str, pa.DataType]], head: GoalHead) -> _Table:
            own = {plain: logged[own] for plain, own in _as_plain(head, goals).items()}
            fields = [*_CLOSED, *labels, *_floats(*own)]
            return _Table(out / "outcomes" / f"{name}.parquet", fields, own)

        self._impressions = outcomes("impressions", [("clicked", pa.bool_())], goals.heads[0])
        labels = [("bucket", pa.int8()), ("converted_in", pa.int8())]
        labels += _floats("p_by_now", "first_value", "revenue")
        self._buckets = {
            head: outcomes(outcomes_name(head, goals), labels, head) for head in goals.heads
        }

    def add(self, work: Work, names: Mapping[int, str]) -> None:
        """`names` are the slot table's, as they stood for this work."""
        rows = work.rows
        if len(scored := work.scored.positions):
            order = _by_id_within_instants(rows.due[scored], rows.id[scored])
            self._predictions.add(
                {
                    "id": rows.id[scored][order],
                    "time": rows.time[scored][order],
                    "served_version": np.where(work.served_versions, work.served_versions, -1)[
                        order
                    ],
                    "predictions": work.scored.entries["predictions"][order],
                }
            )
        if len(shown := work.impressions.positions):
            closed = _closed(self._impressions, work, work.impressions, names)
            self._impressions.add(closed | {"clicked": rows.clicked[shown]})
        for head, buckets in work.buckets.items():
            closing, table = buckets.positions, self._buckets[head]
            bucket, converted_in = rows.bucket[closing], rows.converted_in[closing]
            by_now = buckets.entries[head.name].cumsum(axis=1)[np.arange(len(closing)), bucket]
            labels = {
                "bucket": bucket,
                "converted_in": np.where(converted_in <= bucket, converted_in, -1),
                "p_by_now": -np.expm1(-by_now),
                "first_value": rows.first_value[closing],
                "revenue": rows.revenue[closing],
            }
            table.add(_closed(table, work, buckets, names) | labels)

    def close(self) -> None:
        for table in (self._predictions, self._impressions, *self._buckets.values()):
            table.close()


def outcomes_name(head: GoalHead, goals: Goals) -> str:
    if head.of_views:
        return f"views.{head.goal}"
    return "buckets" if head == goals.heads[0] else f"buckets.{head.goal}"


def _as_plain(head: GoalHead, goals: Goals) -> dict[str, str]:
    """Every head's outcomes have the same columns. These are what they hold for this one."""
    own = dict(zip(HEADS, ("p_click", head.name, head.value), strict=True))
    own |= {f"served_{plain}": f"served_{name}" for plain, name in own.items()}
    # With several goals, nothing says which of them a present model predicts.
    incumbent = HEADS[:2] if len(goals.steps) == 1 and not head.of_views else HEADS[:1]
    return own | {f"incumbent_{name}": f"incumbent_{name}" for name in incumbent}


def _closed(
    table: _Table, work: Work, closed: Entries, names: Mapping[int, str]
) -> dict[str, Array]:
    rows = work.campaigns[closed.positions]
    numbers = np.full(rows.max() + 1, -1, np.int32)
    numbers[rows] = 0
    for row in np.flatnonzero(numbers == 0).tolist():
        known = table.campaigns
        numbers[row] = known.setdefault(names[row], len(known)) if row in names else -1
    return {
        "key": work.rows.key[closed.positions],
        "scored_at": closed.entries["scored_at"],
        "campaign": numbers[rows],
        "predictions": closed.entries["predictions"],
    }


def _by_id_within_instants(due: Array, ids: Array) -> Array | slice:
    """The stages order an instant's rows by a hash of the id, which means nothing to a reader."""
    return order_of(due, ids) if (due[1:] == due[:-1]).any() else slice(None)

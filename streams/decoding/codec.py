"""Events on topics: one JSON, Avro or Protobuf object to a record, or many events packed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.config.source_tables import OUTCOME_FIELDS
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.json_values import FORMAT, JsonPath, paths_of
from bidloop_contract.events.kinds import FeatureNames, Kind, feature_column
from bidloop_contract.events.packed import MARK as PACKED
from streams.decoding.fields import Rows
from streams.decoding.json_rows import JsonRows
from streams.decoding.layout import ColumnMapping
from streams.decoding.mapping import Mapped, map_rows
from streams.decoding.registry import Registry, schema_id
from streams.decoding.unpacking import column_types, unpacked_together
from streams.frames import (
    DERIVED_SCHEMA,
    EVENT_SCHEMA,
    Reason,
    Rejection,
    feature_schema,
    slot_column,
)

__all__ = ["MARK", "Decoder", "encode"]

MARK = b'{"bidloop":%d,' % FORMAT
"""How our own producers start a record. No table's mapping applies to such a record."""

_BATCH_BYTES = 16 << 20
_AS_THEY_COME = {*DERIVED_SCHEMA, "has_features"}
_ALWAYS = {name: EVENT_SCHEMA[name] for name in ("id", "time", "received")}


class Decoder:
    """Reads one kind's records, by its table's mapping or by the event's own field names.

    The own names apply to records that start with `MARK`, and to those that have `id` and `time`
    but neither of the columns that the table names for them. What becomes of a record never
    depends on the others in its batch.
    """

    def __init__(
        self,
        sources: Sources,
        kind: Kind,
        *,
        by_user: bool = False,
        registry: Registry | None = None,
    ) -> None:
        """With `by_user`, a conversion that has a user needs no id. A `registry` has to have
        fetched the schemas of the records that are decoded."""
        self._kind, self._registry = kind, registry
        self._own = ColumnMapping.canonical(sources, kind)
        self._own = replace(self._own, by_user=by_user and self._own.by_user)
        self._packed_types = column_types(self._own.names)
        self._own_rows = JsonRows(_own_paths(self._own), self._own)
        self._mapped = layout = _on_a_topic(ColumnMapping.of(sources, kind), self._own)
        features = set(layout.features.values())
        paths = {column: paths_of(column, column in features) for column in layout.wanted()}
        paths |= {c: p for c, p in _own_paths(self._own).items() if c in features - layout.required}
        self._renamed = {*layout.id, layout.columns["time"]} - {"id", "time"}
        paths |= {name: [(name,)] for name in ("id", "time") if name not in paths}
        self._mapped_rows = JsonRows(paths, layout, layout.preset.reshape)

    def decode(
        self,
        values: Sequence[bytes | None],
        offsets: Sequence[int] | Array,
        record_times_us: Sequence[int] | Array,
        source: str,
    ) -> tuple[pl.DataFrame, list[Rejection]]:
        """The events in log order, each with its offset as `position`, and the rejections.

        Records that the table's `only` or `skip` leave out are in neither.
        """
        positions, now = np.asarray(offsets, np.int64), np.asarray(record_times_us, np.int64)
        records = [value or b"" for value in values]
        unread = self._to_json(records)
        sizes = np.fromiter(map(len, records), np.int64).cumsum() // _BATCH_BYTES
        cuts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(records)]
        parts = [
            part
            for start, stop in itertools.pairwise(cuts)
            for part in self._map(records[start:stop], positions[start:stop], now[start:stop])
        ]
        frames = [part.frame for part in parts if len(part.frame)]
        if len(frames) > 1:
            frames = [pl.concat(frames, how="diagonal").sort("position", maintain_order=True)]
        frame = frames[0] if frames else pl.DataFrame(schema=_ALWAYS | {"position": pl.Int64()})
        rejected = sorted(rejection for part in parts for rejection in part.rejected)
        causes = {int(positions[at]): problem for at, problem in unread.items()}
        return frame, [
            Rejection(kind, why, source, at, causes.get(at, text))
            for at, kind, why, text in rejected
        ]

    def _to_json(self, records: list[bytes]) -> dict[int, str]:
        """In place. A record that cannot be read is left empty, and its problem returned."""
        problems: dict[int, str] = {}
        if self._registry is None:
            return problems
        for at, record in enumerate(records):
            if (number := schema_id(record)) is not None:
                try:
                    records[at] = self._registry.to_json(record, number)
                except ValueError as error:
                    records[at], problems[at] = b"", str(error)
        return problems

    def _map(self, records: list[bytes], positions: Array, now: Array) -> Iterator[Mapped]:
        def read(reader: JsonRows, chosen: Array) -> tuple[Rows, Array]:
            rows = reader.read(_chosen(records, chosen), positions[chosen])
            return rows, np.searchsorted(positions, rows.positions)

        own, is_packed = _start_with(records, MARK), _start_with(records, PACKED)
        if is_packed.any():
            yield self._unpack(_chosen(records, is_packed), positions[is_packed], now[is_packed])
        if not (own | is_packed).all():
            rows, at = read(self._mapped_rows, ~own & ~is_packed)
            if (plain := self._use_own_names(rows)).any():
                own[at[plain]] = True
                rows, at = read(self._mapped_rows, ~own & ~is_packed)
            yield map_rows(rows, self._mapped, now[at])
        if own.any():
            rows, at = read(self._own_rows, own)
            yield map_rows(rows, self._own, now[at])

    def _unpack(self, records: list[bytes], positions: Array, now: Array) -> Mapped:
        """Packed events pass the checks of any others. They share their record's position."""
        frames, problems = unpacked_together(records, self._packed_types)
        rejected = [
            (int(positions[at]), self._kind, Reason.INVALID, problem)
            for at, problem in problems.items()
        ]
        empty = pl.DataFrame(schema=_ALWAYS | {"record": pl.Int64()})
        events = pl.concat([empty, *frames], how="diagonal")
        events = events.with_columns(pl.col("time", "received").cast(pl.Datetime("us", "UTC")))
        record_of = events.drop_in_place("record").to_numpy()
        rows = Rows(events.to_dict(), np.arange(len(events)))
        mapped = map_rows(rows, self._own, now[record_of])
        kept = mapped.frame["position"].to_numpy()
        # No mapping applies to what our own stages have added.
        added = [
            name
            for name in events.columns
            if name in _AS_THEY_COME or name.startswith(slot_column(""))
        ]
        mapped.frame = mapped.frame.with_columns(
            *(events[name].gather(kept) for name in added), position=positions[record_of[kept]]
        )
        for row, kind, reason, problem in mapped.rejected:
            rejected.append((int(positions[record_of[row]]), kind, reason, problem))
        return replace(mapped, rejected=rejected)

    def _use_own_names(self, rows: Rows) -> Array:
        if not self._renamed or not {"id", "time"} <= rows.columns.keys():
            return np.zeros(len(rows.positions), np.bool_)
        plain = rows.columns["id"].is_not_null() & rows.columns["time"].is_not_null()
        for column in self._renamed & rows.columns.keys():
            plain &= rows.columns[column].is_null()
        return plain.to_numpy()


def _start_with(records: list[bytes], mark: bytes) -> Array:
    return np.fromiter(map(bytes.startswith, records, itertools.repeat(mark)), np.bool_)


def _chosen(records: list[bytes], mask: Array) -> list[bytes]:
    return list(itertools.compress(records, mask.tolist()))


def _own_paths(layout: ColumnMapping) -> dict[str, list[JsonPath]]:
    return {column: [tuple(column.split(".", 1))] for column in layout.wanted()}


def _on_a_topic(layout: ColumnMapping, own: ColumnMapping) -> ColumnMapping:
    """A record has an id and a time, and is one event: outcomes have topics of their own."""
    outcomes = set(OUTCOME_FIELDS)
    if layout.kind is not Kind.CONVERSION:
        outcomes.add("value")
    columns = {name: column for name, column in layout.columns.items() if name not in outcomes}
    return replace(
        layout,
        id=layout.id or ("id",),
        columns={"time": "time", **columns},
        features={**own.features, **layout.features},
        by_user=own.by_user,
    )


def encode(frame: pl.DataFrame, kind: Kind, names: FeatureNames) -> list[bytes]:
    """Each event as the JSON that decodes to it again, under any config with these features."""
    fields = [pl.lit(FORMAT).alias("bidloop")]
    for name in EVENT_SCHEMA:
        if name in ("time", "received"):
            written = pl.col(name).cast(pl.Datetime("us")).dt.to_string("%Y-%m-%dT%H:%M:%S%.6fZ")
            fields.append(written)
        elif name in frame.columns and name != "has_features":
            fields.append(pl.col(name))
    features = [
        # A float32's own shortest digits need not read back as it by way of a float64.
        frame[column].cast(pl.Float64 if dtype == pl.Float32 else dtype).alias(name)
        for column, dtype in feature_schema(names).items()
        if column in frame.columns and kind is not Kind.CONVERSION
        for name in [column.removeprefix(feature_column(""))]
    ]
    records = frame.select(fields)
    if features:
        records = records.with_columns(features=pl.DataFrame(features).to_struct())
    return records.write_ndjson().encode().split(b"\n")[:-1]

"""From requests to the records for one topic. Requests that come together are decoded together."""

import asyncio
import time
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from bidloop.http.answers import Refusal
from bidloop_contract.config.sources import Sources
from bidloop_contract.durations import format_time
from bidloop_contract.events.json_values import follow
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.scalars import NO_VALUE
from bidloop_contract.events.schemas import stand_in_id
from bidloop_contract.limits import MAX_RECORD_BYTES, TOO_LONG
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from streams.decoding.codec import Decoder, encode
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain

Records = list[tuple[bytes | None, bytes]]
"""Keys and values. A conversion without an id has no key."""


class _Value(NamedTuple):
    json: bytes
    stamped: bool
    """It came without a time."""


class EventIntake:
    def __init__(self, sources: Sources, kind: Kind) -> None:
        if sources.identity:
            Pseudonyms.from_environment()  # a throwaway's signals would match no other sender's
        self.kind, self._names = kind, sources.feature_names()
        self._decoder, self._layout = (
            Decoder(sources, kind, by_user=sources.attributes_live()),
            ColumnMapping.of(sources, kind),
        )
        self._columns = {plain(column): column for column in self._layout.wanted()}
        """Senders spell names their own way, as in AppsFlyer's event_revenue_USD."""
        self._waiting: list[tuple[list[_Value], asyncio.Future[Records]]] = []
        self._decoder.decode([b'{"id":"a"}'], [0], [0], "")  # compiles, before any request waits

    async def take(self, records: list[dict[str, Any]]) -> Records:
        """All of a request's events, stamped as received now, or a refusal of them all."""
        now = format_time(time.time_ns() // 1000)
        values = [self._completed(record, now) for record in records]
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._decode_waiting)
        done: asyncio.Future[Records] = loop.create_future()
        self._waiting.append((values, done))
        return await done

    def _completed(self, record: dict[str, Any], now: str) -> _Value:
        """A notice has no time of its own: it happens when it comes."""
        layout = self._layout
        record = {self._columns.get(plain(key), key): v for key, v in record.items()} | record

        def lacks(column: str) -> bool:
            return record.get(column) is None and follow(record, column) is None

        for needed in filter(lacks, () if "bidloop" in record else layout.source.only):
            raise Refusal(400, f'"{needed}" is missing, which tells what the record is')
        column = layout.columns.get("time", "time")
        renamed = {*layout.id, column} - {"id", "time"}
        if "bidloop" in record or (not lacks("id") and all(map(lacks, renamed))):
            # With "time" the event's own names apply, unless it is only the time that is renamed.
            column = "time" if not lacks("time") or renamed != {column} else column
        given = record.get(column)  # a vendor leaves empty what it does not know
        stamped = lacks(column) or (isinstance(given, str) and given.strip().lower() in NO_VALUE)
        return _Value(msgspec.json.encode(record | {column: now} if stamped else record), stamped)

    def _decode_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            outcomes = self._decode([values for values, _ in waiting])
        except Exception as error:  # or these requests would wait for ever
            outcomes = [error] * len(waiting)
        for (_, done), outcome in zip(waiting, outcomes, strict=True):
            if isinstance(outcome, Exception) and not done.done():
                done.set_exception(outcome)
            elif isinstance(outcome, list) and not done.done():
                done.set_result(outcome)

    def _decode(self, requests: list[list[_Value]]) -> list[Records | Exception]:
        now = time.time_ns() // 1000
        values = [value for request in requests for value in request]
        owners = [(at, n) for at, request in enumerate(requests) for n in range(len(request))]
        frame, rejections = self._decoder.decode(
            [v.json for v in values], np.arange(len(values)), np.full(len(values), now), "request"
        )
        frame = frame.with_columns(received=pl.lit(now, pl.Int64))
        if self.kind is Kind.CONVERSION:
            frame = _with_order_ids(frame, values)
        problems = [(rejection.position, rejection.problem) for rejection in rejections]
        taken: list[Records] = [[] for _ in requests]
        encoded = encode(frame, self.kind, self._names)
        for position, key, value in zip(frame["position"], frame["id"], encoded, strict=True):
            taken[owners[position][0]].append((key and key.encode(), value))
            if len(value) > MAX_RECORD_BYTES:
                problems.append((position, TOO_LONG))
        outcomes: list[Records | Exception] = list(taken)
        for position, problem in sorted(problems, reverse=True):
            request, number = owners[position]
            outcomes[request] = Refusal(400, f"record {number + 1}: {problem}")
        return outcomes


def _with_order_ids(orders: pl.DataFrame, values: list[_Value]) -> pl.DataFrame:
    ids = [
        stand_in_id(order.get("event"), order.get("value"), order.get("currency"))
        if values[order["position"]].stamped and not order.get("event_id")
        else order.get("event_id")
        for order in orders.iter_rows(named=True)
    ]
    return orders.with_columns(event_id=pl.Series(ids, dtype=pl.String))

"""The way from an event to its log: lag, retries, outages and disorder. Times are milliseconds."""

import numpy as np
import polars as pl
from numpy.random import Generator

from bidloop.simulator.world import START, World
from bidloop_contract.durations import parse_duration
from bidloop_contract.events.kinds import Kind

# The median lag and the longest. With a retry on top, they stay inside the default click window
# and grace, so that lag alone changes no label and the truth stays exact.
_LAGS = {
    Kind.IMPRESSION: (200, 90_000),
    Kind.CLICK: (300, 90_000),
    Kind.CONVERSION: (4000, 1_200_000),
}
_LONGEST_RETRY = 60_000


class Delivery:
    """One log's events in flight. What has not arrived by `end` is never logged."""

    def __init__(self, kind: Kind, world: World, end: int) -> None:
        self._kind, self._world, self._end = kind, world, end
        self._in_flight: list[pl.DataFrame] = []

    def send(self, events: pl.DataFrame, rng: Generator) -> None:
        world, count = self._world, len(events)
        median, longest = _LAGS[self._kind]
        lag = np.minimum(rng.lognormal(np.log(median), 1.0, count), longest)
        held_up = rng.random(count) < world.stragglers
        lag[held_up] = rng.uniform(0, longest, int(held_up.sum()))
        received = events["time"].to_numpy() + lag.astype(np.int64)
        if self._kind is Kind.IMPRESSION:
            received = np.minimum(received, self._end)  # every auction in the truth is in the log

        retried = np.flatnonzero(rng.random(count) < world.retries)
        again = received[retried] + rng.integers(1, _LONGEST_RETRY, len(retried))
        events = pl.concat([events, events[retried]])
        events.insert_column(2, pl.Series("received", np.append(received, again)))
        if self._kind is Kind.CONVERSION:
            events = self._through_outage(events).drop("advertiser")
        stray = rng.integers(0, parse_duration(world.disorder) // 1000 + 1, len(events))
        events = events.with_columns(written=pl.col("received") + pl.Series(stray))
        self._in_flight.append(events.filter(pl.col("received") <= self._end))

    def collect(self, before: int | None) -> pl.DataFrame:
        """The rows that the log gains before this time, or all that are left."""
        events = pl.concat(self._in_flight).sort("written", maintain_order=True)
        due = len(events) if before is None else events["written"].search_sorted(before, "left")
        # Copied, or a few waiting rows would keep the text of their whole chunk alive.
        self._in_flight = [pl.DataFrame(events[due:].to_arrow())]
        return events[:due].drop("written")

    def _through_outage(self, events: pl.DataFrame) -> pl.DataFrame:
        outage = self._world.outage
        if outage is None:
            return events
        start = (START + parse_duration(outage.start)) // 1000
        end = start + parse_duration(outage.length) // 1000
        hit = pl.col("received").is_between(start, end)
        if outage.advertiser is not None:
            hit &= pl.col("advertiser") == outage.advertiser
        return events.with_columns(received=pl.when(hit).then(end).otherwise("received"))

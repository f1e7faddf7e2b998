"""Sums of the joiner's rows by campaign, creative, publisher and day, in bounded memory."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from agents.learner.feedback import heads_of
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.config.goals import VIEW_SAMPLE
from bidloop_contract.durations import DAY, to_datetime
from streams.examples import Examples, RowType, is_sampled
from streams.features import CAMPAIGN, column_of
from streams.frames import LogSlice
from streams.hashing import murmur3

MAX_CELLS = 1_000_000
"""Beyond so many, the smallest publishers are merged and no longer judged."""
OTHER = 0
"""The code of a missing value."""

_KEYS = ("campaign", "creative", "publisher", "day", "head", "bucket")


class Tally:
    """`shown` has a row per creative and `closed` per goal head and delay bucket.

    Days are the campaign's own.
    """

    def __init__(
        self, plan: Plan, fields: Mapping[str, str | None], campaigns: Sequence[Campaign], days: int
    ) -> None:
        self.names: dict[int, str] = {}
        self.start: int | None = None
        self.end = 0
        self._goals = plan.goals
        self._fields = {"campaign": CAMPAIGN, **fields}
        self._kept_days = days + plan.goals.reach // DAY + 2
        self._zones: dict[str, list[str]] = {}
        for campaign in campaigns:
            self._zones.setdefault(campaign.timezone, []).append(campaign.name)
        self._zones.pop("UTC", None)
        nothing = plan.joining.no_examples
        self._shown, self._closed = [self._shown_of(nothing)], [self._closed_of(nothing)]
        self._unmerged = 0

    def add(self, logs: LogSlice, rows: Examples) -> None:
        """One slice of the logs, and what the joiner made of it."""
        for frame in logs.frames.values():
            for name in filter(None, self._fields.values()):
                column = column_of(name)
                if column in frame and len(self.names) < MAX_CELLS:
                    texts = frame[column].unique().drop_nulls().cast(pl.String).to_list()
                    self.names.update(zip(murmur3(texts).tolist(), texts, strict=True))
        if len(rows):
            self.start = int(rows.due[0]) if self.start is None else self.start
            self._shown.append(self._shown_of(rows))
            self._closed.append(self._closed_of(rows))
            self._unmerged += len(self._shown[-1]) + len(self._closed[-1]) + 1000
        self.end = max(self.end, logs.until or 0)
        if self._unmerged > MAX_CELLS // 2:
            self.tables()

    def tables(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """`shown` and `closed`."""
        recent = pl.col("day") > self.end // DAY - self._kept_days
        tables = [_summed(pl.concat(parts).filter(recent)) for parts in (self._shown, self._closed)]
        pair = ["campaign", "publisher"]
        sizes = tables[0].group_by(pair).agg(size=(pl.col("impressions") + pl.col("clicks")).sum())
        while sum(map(len, tables)) > MAX_CELLS and len(sizes):
            sizes = sizes.sort("size", *pair, descending=True).head(len(sizes) // 2)
            kept = pl.when(pl.col("size").is_not_null()).then("publisher").otherwise(OTHER)
            tables = [
                _summed(table.join(sizes, pair, "left").with_columns(kept).drop("size"))
                for table in tables
            ]
        self._shown, self._closed, self._unmerged = tables[:1], tables[1:], 0
        return tables[0], tables[1]

    def _shown_of(self, rows: Examples) -> pl.DataFrame:
        at = np.flatnonzero(rows.row_type <= RowType.CLICK)
        row_type, price = rows.row_type[at], rows.price[at].astype(np.float64)
        sums = {
            "impressions": row_type == RowType.IMPRESSION,
            "clicks": row_type != RowType.IMPRESSION,
            "bought": row_type != RowType.CLICK,
            "priced": ~np.isnan(price),
            "spend": np.nan_to_num(price),
        }
        return self._table(rows, at, ("campaign", "creative", "publisher"), sums)

    def _closed_of(self, rows: Examples) -> pl.DataFrame:
        at = np.flatnonzero(rows.row_type == RowType.BUCKET)
        first, net = (
            amounts[at].astype(np.float64) for amounts in (rows.first_value, rows.revenue)
        )
        bucket = rows.bucket[at]
        converted = rows.converted_in[at] == bucket
        value, settled = np.nan_to_num(first) * converted, ~np.isnan(net)
        head, earned = heads_of(rows, self._goals)[at], np.nan_to_num(rows.earned[at])
        of_views = np.array([own.of_views for own in self._goals.heads])[head]
        sums = {
            "closed": np.where(of_views, VIEW_SAMPLE * is_sampled(rows.key[at]), 1),
            "earned": earned,
            "earned_square": earned.astype(np.float64) ** 2,
            "conversions": converted,
            "valued": converted & ~np.isnan(first),
            "value": value,
            "square": value**2,
            "settled_first": np.nan_to_num(first) * settled,
            "settled_net": np.nan_to_num(net),
        }
        return self._table(rows, at, ("campaign", "publisher"), sums, head=head, bucket=bucket)

    def _table(
        self, rows: Examples, at: Array, parts: Sequence[str], sums: dict[str, Array], **keys: Array
    ) -> pl.DataFrame:
        for part in parts:
            name = self._fields[part]
            codes = rows.features["hash"][name][at] if name else np.zeros(len(at))
            keys[part] = codes.astype(np.uint32)
        times = rows.time[at]
        for zone, names in self._zones.items() if len(at) else ():
            ahead = offset_of(zone, int(rows.due[at[-1]]))
            times = times + ahead * np.isin(keys["campaign"], murmur3(names))
        columns = keys | {"day": times // DAY} | {k: v.astype(np.float64) for k, v in sums.items()}
        return _summed(pl.DataFrame(columns))


def offset_of(zone: str, time: int) -> int:
    """How far a zone's clocks are ahead of UTC."""
    ahead = to_datetime(time).astimezone(ZoneInfo(zone)).utcoffset() or timedelta()
    return ahead // timedelta(microseconds=1)


def _summed(table: pl.DataFrame) -> pl.DataFrame:
    return table.group_by([key for key in _KEYS if key in table], maintain_order=True).sum()

"""Sums of the outcomes by campaign, creative, publisher and day, in bounded memory."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from zoneinfo import ZoneInfo

import polars as pl

from agents.plan import Plan
from agents.recorder.stage import CLICKS, IMPRESSIONS
from bidloop_contract.config.campaigns import Campaign
from bidloop_contract.durations import DAY, to_datetime

MAX_CELLS = 1_000_000
"""Beyond so many, the smallest publishers are merged and no longer judged."""
OTHER = ""
"""Stands for a missing value."""

_TEXTS = ("campaign", "creative", "publisher")
_KEYS = dict.fromkeys(_TEXTS, pl.String) | dict.fromkeys(["day", "head", "bucket"], pl.Int64)
_SHOWN = ("impressions", "clicks", "bought", "priced", "spend", "predicted", "actual")
_CLOSED = ("closed", "conversions", "valued", "value", "square", "earned", "earned_square")
_SETTLED = ("settled_first", "settled_net", "predicted", "actual")


class Tally:
    """`shown` has a row per creative and `closed` per goal head and delay bucket.

    Days are the campaign's own. `predicted` and `actual` are of the labels that had a prediction.
    """

    def __init__(self, plan: Plan, campaigns: Sequence[Campaign], days: int) -> None:
        self.start: int | None = None
        self._heads = {plan.table_of(h): (n, h) for n, h in enumerate(plan.converting)}
        self.tables = [IMPRESSIONS, CLICKS, *self._heads]
        self._kept_days, self._latest = days + 2, 0
        self._zones: dict[str, list[str]] = {}
        for campaign in campaigns:
            self._zones.setdefault(campaign.timezone, []).append(campaign.name)
        self._zones.pop("UTC", None)
        self._shown = [_empty([*_TEXTS, "day"], _SHOWN)]
        self._closed = [_empty(_KEYS.keys() - {"creative"}, (*_CLOSED, *_SETTLED))]
        self._unmerged = 0

    def add(self, table: str, rows: pl.LazyFrame) -> None:
        times = pl.col("scored_at").dt.epoch("us")
        first, last = rows.select(times.min(), last=times.max()).collect().row(0)
        if first is None:
            return
        self.start, self._latest = min(first, self.start or first), max(last, self._latest)
        time = pl.col("time").dt.epoch("us")
        for zone, names in self._zones.items():
            time += pl.col("campaign").is_in(names).fill_null(False) * offset_of(zone, last)
        rows = rows.with_columns(pl.col(_TEXTS).fill_null(OTHER), day=time // DAY)
        if table in self._heads:
            parts, (number, head) = self._closed, self._heads[table]
            edges = pl.col("edge").dt.total_microseconds()
            bucket = edges.replace_strict(list(head.edges), range(len(head.edges)), default=None)
            rows = rows.with_columns(**_of_buckets(), head=number, bucket=bucket).drop_nulls(
                "bucket"
            )
        else:
            parts, rows = self._shown, rows.with_columns(**_of_traffic(table))
        parts.append(_summed(rows.select(parts[0].columns).cast(parts[0].schema)))
        self._unmerged += len(parts[-1]) + 1000
        if self._unmerged > MAX_CELLS // 2:
            self.sums()

    def sums(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """`shown` and `closed`. Of the days that findings do not look at, only totals are kept."""
        oldest = self._latest // DAY - self._kept_days
        parts = pl.selectors.by_name("creative", "publisher", require_all=False)
        merged = [pl.when(pl.col("day") > oldest).then(parts).fill_null(OTHER)]
        merged.append(pl.col("day").clip(oldest))
        tables = [
            _summed(pl.concat(p).lazy().with_columns(merged)) for p in (self._shown, self._closed)
        ]
        pair = ["campaign", "publisher"]
        sizes = tables[0].group_by(pair).agg(size=(pl.col("impressions") + pl.col("clicks")).sum())
        while sum(map(len, tables)) > MAX_CELLS and len(sizes):
            sizes = sizes.sort("size", *pair, descending=True).head(len(sizes) // 2)
            kept = pl.when(pl.col("size").is_not_null()).then("publisher").fill_null(OTHER)
            tables = [
                _summed(table.join(sizes, pair, "left").lazy().with_columns(kept).drop("size"))
                for table in tables
            ]
        self._shown, self._closed, self._unmerged = tables[:1], tables[1:], 0
        return tables[0], tables[1]


def _of_traffic(table: str) -> dict[str, pl.Expr]:
    """A click that stands alone was bought as an impression is."""
    shown = table == IMPRESSIONS
    bought = pl.lit(True) if shown else pl.col("alone")
    predicted = pl.col("p_click") if shown else pl.lit(None, pl.Float32)
    return {
        "impressions": pl.lit(shown),
        "clicks": pl.lit(not shown),
        "bought": bought,
        "priced": bought & pl.col("price").is_not_null(),
        "spend": pl.col("price") * bought,
        "predicted": predicted,
        "actual": pl.col("clicked") & predicted.is_not_null() if shown else pl.lit(False),
    }


def _of_buckets() -> dict[str, pl.Expr]:
    converted, weight = pl.col("converted_now"), pl.col("stands_for")
    first, net, earned = (pl.col(n).cast(pl.Float64) for n in ("first_value", "revenue", "earned"))
    judged = (pl.col("p_now") > 0) & (converted | ~pl.col("converted"))
    return {
        "closed": weight,
        "conversions": converted,
        "valued": converted & first.is_not_null(),
        "value": first * converted,
        "square": first**2 * converted,
        "earned": earned,
        "earned_square": earned**2,
        "settled_first": first * net.is_not_null(),
        "settled_net": net,
        "predicted": pl.col("p_now") * judged * weight,
        "actual": converted & judged,
    }


def offset_of(zone: str, time: int) -> int:
    """How far a zone's clocks are ahead of UTC."""
    ahead = to_datetime(time).astimezone(ZoneInfo(zone)).utcoffset() or timedelta()
    return ahead // timedelta(microseconds=1)


def _empty(keys: Collection[str], sums: Sequence[str]) -> pl.DataFrame:
    own = {key: kind for key, kind in _KEYS.items() if key in keys}
    return pl.DataFrame(schema=own | dict.fromkeys(sums, pl.Float64))


def _summed(table: pl.LazyFrame) -> pl.DataFrame:
    keys = [key for key in _KEYS if key in table.collect_schema()]
    return table.group_by(keys).sum().sort(keys).collect()

"""Simulated logs with known rates, and the accidents that befall them. Times are in hours."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from agents.plan import Plan
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.durations import HOUR
from bidloop_contract.events.kinds import FeatureNames, Kind, feature_column
from tests.support.stages import backtest
from tests.support.timeline import ORIGIN

SIZES = {"campaign": 12, "site": 40, "device": 5, "region": 8}
SLOW = {"delay": 36.0, "window": "7d", "hourly": 3000, "click_rate": 0.1}
TIME, RECEIVED = pl.col("time"), pl.col("received")


@dataclass(frozen=True)
class Traffic:
    hours: float
    window: str
    truth: pl.DataFrame
    impressions: pl.DataFrame
    clicks: pl.DataFrame
    conversions: pl.DataFrame

    @classmethod
    def of(
        cls,
        hours,
        seed=0,
        *,
        hourly=8000,
        click_rate=0.03,
        conversion_rate=0.1,
        delay=2.0,
        window="1d",
        spread=0.7,
        swing=0.0,
    ):
        """`delay` is the mean, or gives so many delays. `spread` is that of the log of an
        order's value, and `swing` how far the day's peak lies above the mean traffic."""
        rng = np.random.default_rng(seed)
        times = np.sort(rng.uniform(0, hours, int(hours * hourly * (1 + swing))))
        times = times[rng.random(len(times)) * (1 + swing) < 1 + swing * np.sin(times * np.pi / 12)]
        count = len(times)
        values = {name: rng.integers(size, size=count) for name, size in SIZES.items()}
        rates = {}
        for head, mean in (("p_click", click_rate), ("p_conversion", conversion_rate)):
            lift = np.prod([rng.lognormal(0, 0.25, SIZES[n])[values[n]] for n in SIZES], axis=0)
            rates[head] = lift * mean / lift.mean()
        truth = pl.DataFrame({"time": times, **values, **rates, "value": 30.0}).with_columns(
            *(pl.format(name + "-{}", name).alias(name) for name in SIZES),
            id=pl.int_range(count).cast(pl.String),
            received=TIME,
        )
        clicks = truth.filter(rng.random(count) < rates["p_click"])
        orders = clicks.filter(rng.random(len(clicks)) < clicks["p_conversion"].to_numpy())
        waits = delay(rng, len(orders)) if callable(delay) else rng.exponential(delay, len(orders))
        paid = 30 * rng.lognormal(-(spread**2) / 2, spread, len(orders))
        return cls(
            hours,
            window,
            truth,
            truth.select("id", "time", "received", *SIZES),
            clicks.select("id", pl.col("time", "received") + 0.003),
            orders.select("id", pl.col("time", "received") + 0.004 + waits, value=paid),
        )

    def delayed(self, feed, start, length, by):
        """Events that arrive in this stretch do so later."""
        later = RECEIVED + by * _within(RECEIVED, start, length)
        return replace(self, **{feed: getattr(self, feed).with_columns(later)})

    def stalled(self, feed, start, length):
        """They all arrive at its end."""
        flushed = pl.when(_within(RECEIVED, start, length)).then(start + length).otherwise(RECEIVED)
        return replace(self, **{feed: getattr(self, feed).with_columns(received=flushed)})

    def lost(self, feed, start, length, share, where=True):
        """`where` chooses among the impressions."""
        hit = _within(RECEIVED, start, length) & _some(share) & self._among(where)
        return replace(self, **{feed: getattr(self, feed).filter(~hit)})

    def resent(self, start, length, after):
        twice = {
            feed: pl.concat([events, again.with_columns(RECEIVED + after)])
            for feed in ("impressions", "clicks", "conversions")
            for events in [getattr(self, feed)]
            for again in [events.filter(_within(RECEIVED, start, length))]
        }
        return replace(self, **twice)

    def skewed(self, feed, start, length, by):
        """The sender's clock is wrong. Arrival times are right."""
        wrong = TIME + by * _within(RECEIVED, start, length)
        return replace(self, **{feed: getattr(self, feed).with_columns(wrong)})

    def flooded(self, start, length, count, site="site-3"):
        """Bots on one site click every ad, and buy nothing."""
        when = pl.Series(np.linspace(start, start + length, count))
        shown = self.impressions.head(count).with_columns(
            id=f"bot-{start}-" + pl.col("id"), time=when, received=when, site=pl.lit(site)
        )
        clicked = shown.select("id", pl.col("time", "received") + 0.001)
        return replace(
            self,
            impressions=pl.concat([self.impressions, shown]),
            clicks=pl.concat([self.clicks, clicked]),
        )

    def fallen(self, head, start, share):
        """No accident: from `start` on, the true rate is lower by this share."""
        hit = self._among(start <= TIME) & _some(share)
        truth = self.truth.with_columns(pl.col(head) * (1 - share * (start <= TIME)))
        clicks = self.clicks.filter(~hit) if head == "p_click" else self.clicks
        return replace(self, truth=truth, clicks=clicks, conversions=self.conversions.filter(~hit))

    def batched(self, every, start=0):
        """No accident either: conversions are uploaded every so many hours."""
        uploaded = pl.when(start <= RECEIVED).then((RECEIVED / every).ceil() * every)
        uploaded = uploaded.otherwise(RECEIVED)
        return replace(self, conversions=self.conversions.with_columns(uploaded))

    def staged(self):
        """A plan and frames, for `drive`."""
        stamps = (pl.col("time", "received") * HOUR).cast(pl.Int64) + ORIGIN
        frames = {k: getattr(self, f"{k}s").with_columns(stamps).sort("received") for k in Kind}
        frames[Kind.IMPRESSION] = frames[Kind.IMPRESSION].rename({"site": feature_column("site")})
        names = FeatureNames(categorical=("site",))
        return Plan.of(tuple(Kind), names, join=JoinSettings(conversion_window=self.window)), frames

    def backtest(self, tables=""):
        text = f'{tables}\n[join]\nconversion_window = "{self.window}"\n'
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for feed in ("conversions", "clicks", "impressions"):
                events = getattr(self, feed).filter(self.hours >= RECEIVED).sort("received")
                stamps = (pl.col("time", "received") * HOUR).cast(pl.Int64) + ORIGIN
                events = events.with_columns(stamps.cast(pl.Datetime("us", "UTC")))
                events.write_parquet(folder / f"{feed}.parquet")
                text += f'[{feed}]\nfiles = ["{feed}.parquet"]\n'
            (folder / "bidloop.toml").write_text(f'{text}features = ["site", "device", "region"]')
            summary = backtest(folder / "bidloop.toml", folder / "out")
            made = pl.read_parquet(folder / "out" / "predictions.parquet").drop("time")
        return Result(self.truth.join(made, on="id", suffix="_online"), summary)

    def _among(self, where):
        return pl.col("id").is_in(self.truth.filter(where)["id"].implode())


@dataclass(frozen=True)
class Result:
    rows: pl.DataFrame
    summary: dict

    @property
    def alarms(self):
        return self.summary["outages"]

    def means(self, column, start, end, step, where=True):
        """By period. A head's own name is its truth."""
        rows = self.rows.filter(_within(TIME, start, end - start), where)
        periods = rows.group_by(period=(TIME - start) // step).agg(pl.mean(column))
        return periods.sort("period")[column].to_numpy()

    def over_truth(self, head, start, end, step):
        return self.means(f"served_{head}", start, end, step) / self.means(head, start, end, step)


def _within(column, start, length):
    return column.is_between(start, start + length, closed="left")


def _some(share):
    """The same auctions on every call."""
    return pl.col("id").hash(1) % 1000 < share * 1000

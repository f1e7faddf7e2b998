"""What a won visit leads to: impressions, clicks and orders, as the logs would hold them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from bidloop.bidder import Decision
from bidloop.simulator.auctions.market import FEATURES, ORDER_VALUE, Market
from bidloop.simulator.auctions.visits import Visit
from bidloop.simulator.delays import DelayDistribution
from bidloop.simulator.world import START
from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY, HOUR, SECOND
from bidloop_contract.events.kinds import Kind, feature_column
from streams.frames import LogSlice

_VIEW_GAP, _CLICK_AFTER = SECOND // 2, 5 * SECOND
_ORDER_SPREAD = 0.6
_ORGANIC = 6  # where all orders would come anyway, so many times a typical ad's come without one


class Win(NamedTuple):
    visit: Visit
    decision: Decision
    ad: int
    p_click: float
    p_conversion: float
    value: float


class AuctionEvents:
    """A page view's luck is the same whoever wins it, so that policies differ by skill alone."""

    def __init__(self, market: Market) -> None:
        self._market, self._settings, self._delays = (
            market,
            market.settings,
            DelayDistribution(market.settings.delay),
        )
        self._random = np.random.default_rng([market.seed, 2])
        self._organic_random = np.random.default_rng([market.seed, 3])
        self._anyway = np.array(self._settings.anyway)[market.codes["segment"]]
        typical = self._settings.lot * self._settings.click_rate * self._settings.conversion_rate
        self._organic = _ORGANIC * typical * self._anyway
        self._waiting: dict[Kind, pl.DataFrame] = {}

    def incremental(self, win: Win) -> float:
        orders = self._settings.lot * win.p_click * win.p_conversion
        return orders * win.value - self._claimed(win) * ORDER_VALUE

    def of_hour(self, hour: int, visits: Sequence[Visit], wins: Sequence[Win]) -> LogSlice:
        """What arrives in this hour, whenever its auction was."""
        draws = 4 if self._market.app is None else 6
        luck = self._random.random((draws, len(visits), self._settings.lot))
        rows = [win.visit.number - visits[0].number for win in wins]
        new = self._funnel(wins, luck[:, rows].reshape(draws, -1))
        if self._anyway.any():
            orders = [new[Kind.CONVERSION], self._organic_orders(visits, wins)]
            new[Kind.CONVERSION] = pl.concat(orders, how="diagonal")
        until, frames = START + (hour + 1) * HOUR - 1, {}
        for kind, frame in new.items():
            frame = frame.with_columns(received=frame["time"])
            frame = pl.concat([self._waiting.get(kind, frame[:0]), frame])
            frame = frame.sort("received", maintain_order=True)
            due = int(frame["received"].to_numpy().searchsorted(until, "right"))
            frames[kind], self._waiting[kind] = frame[:due], frame[due:]
        return LogSlice(frames, until, progress=(hour + 1) / 24 / self._settings.days)

    def _funnel(self, wins: Sequence[Win], luck: Array) -> dict[Kind, pl.DataFrame]:
        lot, decisions = self._settings.lot, [win.decision for win in wins]
        of, view = np.divmod(np.arange(len(wins) * lot), lot)
        texts = {name: [getattr(d, name) for d in decisions] for name in ("id", "campaign", "user")}
        texts |= {feature_column(name): [d.features[name] for d in decisions] for name in FEATURES}
        times = np.array([round(d.time * SECOND) for d in decisions], np.int64)
        shown = pl.DataFrame(texts, dict.fromkeys(texts, pl.String))[of].with_columns(
            id=pl.format("{}-{}", "id", pl.Series(view)),
            time=times[of] + view * _VIEW_GAP,
            price=np.array([decision.cost() for decision in decisions])[of],
        )
        p_click, p_conversion, value = np.array([win[-3:] for win in wins]).reshape(-1, 3)[of].T
        clicked = luck[0] < p_click
        bought = clicked & (luck[1] < p_conversion)
        ads = np.array([win.ad for win in wins], int)[of]
        after = shown.select("id", "user", time=pl.col("time") + _CLICK_AFTER)
        haste, window = self._market.haste[self._market.owners[ads]], self._settings.conversion_days

        def later(events: pl.DataFrame, which: Array, shares: Array, days: int) -> pl.DataFrame:
            within = self._delays.share_by(days * DAY / SECOND, haste[which])
            delays = self._delays.quantile(shares[which] * within, haste[which])
            return events.with_columns(time=pl.col("time") + (delays * SECOND).astype(np.int64))

        if self._market.app is None:
            orders = later(after.filter(bought), bought, luck[2], window)
            orders = orders.with_columns(value=value[bought] * _order_sizes(luck[3, bought]))
        else:
            contexts = np.array([win.visit.context for win in wins], int)[of]
            p_view, p_purchase = self._market.app[:, contexts, ads]
            installed = bought | (~clicked & (luck[1] < p_view))
            installs = later(after.filter(installed), installed, luck[2], days=1)
            bought = installed & (luck[4] < p_purchase)
            paid = value[bought] / self._settings.payers * _order_sizes(luck[3, bought])
            orders = later(installs.filter(bought[installed]), bought, luck[5], window)
            events = [installs.with_columns(event=pl.lit("install"))]
            events.append(orders.with_columns(event=pl.lit("purchase"), value=paid))
            orders = pl.concat(events, how="diagonal")
        return {Kind.IMPRESSION: shown, Kind.CLICK: after.filter(clicked), Kind.CONVERSION: orders}

    def _claimed(self, win: Win) -> float:
        """Of the revenue after its clicks, what would have come anyway, in typical orders."""
        orders, context = self._settings.lot * win.p_click * win.p_conversion, win.visit.context
        return float(
            min(orders * win.value / ORDER_VALUE * self._anyway[context], self._organic[context])
        )

    def _organic_orders(self, visits: Sequence[Visit], wins: Sequence[Win]) -> pl.DataFrame:
        """Orders with a user and no id: those that no ad has claimed."""
        random, means = self._organic_random, self._organic[[visit.context for visit in visits]]
        for win in wins:
            means[win.visit.number - visits[0].number] -= self._claimed(win)
        counts = np.asarray(random.poisson(means)).tolist()
        buyers = [v.request for v, n in zip(visits, counts, strict=True) for _ in range(n)]
        within = self._delays.share_by(self._settings.conversion_days * DAY / SECOND, np.zeros(1))
        delays = self._delays.quantile(random.random(len(buyers)) * within, np.zeros(1))
        times = (np.array([request.time for request in buyers], float) + delays) * SECOND
        users = pl.Series([request.user for request in buyers], dtype=pl.String)
        values = ORDER_VALUE * _order_sizes(random.random(len(buyers)))
        return pl.DataFrame({"user": users, "time": times.astype(np.int64), "value": values})


def write_logs(market: Market, hours: Iterable[LogSlice], out: Path) -> Path:
    """Write Parquet logs with a config that lists the campaigns, and return the config's path."""
    slices = list(hours)
    out.mkdir(parents=True, exist_ok=True)
    lines = []
    for kind in Kind:
        frame = pl.concat([piece.frames[kind] for piece in slices]).drop("received")
        frame = frame.with_columns(pl.col("time").cast(pl.Datetime("us", "UTC")))
        frame = frame.rename(lambda name: name.removeprefix(feature_column("")))
        frame.write_parquet(out / f"{kind}s.parquet")
        lines += [f"[{kind}s]", f'files = ["{kind}s.parquet"]']
        lines += [f"features = {list(FEATURES)}"] if kind is Kind.IMPRESSION else []
    for name, goal in market.goals().items():
        stated = goal.model_dump(mode="json", exclude_unset=True)
        lines += [f"[goals.{name}]", *(f"{key} = {value!r}" for key, value in stated.items())]
    if market.app is None:
        lines += ["[join]", f'conversion_window = "{market.settings.conversion_days}d"']
    keys = {"name", "goal", "target_cpa", "target_roas", "daily_budget", "first_day", "last_day"}
    for campaign in market.campaigns:
        stated = campaign.model_dump(mode="json", include=keys, exclude_none=True)
        lines += ["[[campaigns]]", *(f"{key} = {value!r}" for key, value in stated.items())]
    (out / "bidloop.toml").write_text("\n".join([*lines, ""]).replace("\n[", "\n\n["), "utf-8")
    return out / "bidloop.toml"


def _order_sizes(shares: Array) -> Array:
    """Log-normal with a mean of 1."""
    from scipy.special import ndtri

    sizes: Array = np.exp(_ORDER_SPREAD * ndtri(shares) - _ORDER_SPREAD**2 / 2)
    return sizes

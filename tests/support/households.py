"""A made-up market of households, whose people meet ads on one device and order on another."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from bidloop.simulator import START
from bidloop_contract.durations import DAY, HOUR, MINUTE

SIZES = (0.34, 0.45, 0.14, 0.07)
"""The shares of households with one to four people."""
OWNED = np.array([0.85, 0.65, 0.15])
"""The chance that a person's phone, laptop or tablet is in the logs."""
PLACES = np.array([[40, 42, 10, 5, 3], [70, 2, 22, 4, 2], [90, 3, 1, 3, 3]]) / 100
"""Where each of those is on average: at home, on a carrier, at work, in a café or at a friend's."""
CAMPAIGNS = 4
TABLES = {
    "impressions": {"features": ["kind"], "clicked": "clicked"},
    "conversions": {"id": ""},
    "join": {"conversion_window": "2d"},
}
IDENTITY = {"login": "account", "signals": ["ip"]}


@dataclass
class Market:
    devices: pl.DataFrame
    """`user`, `person` and `household`."""
    impressions: pl.DataFrame
    orders: pl.DataFrame
    """With the truth: the `click` that led to each, and whether it was on `another` device."""

    def logs(self):
        return {
            "impressions": self.impressions.drop("true"),
            "conversions": self.orders.drop("click", "another"),
        }


def market(households, *, days=30, visits=2.0, logins=0.3, sizes=SIZES, seed=0):
    """A device has about `visits` a day. `logins` is the share of people who have an account."""
    rng = np.random.default_rng(seed)
    home = np.arange(households).repeat(1 + rng.choice(len(sizes), households, p=sizes))
    person, kind = np.nonzero(rng.random((len(home), 3)) < OWNED)
    # Most offices are large, and some people work alone.
    shares = 1 / np.arange(1, len(home) // 6 + 2) ** 0.7
    office, friend = (
        rng.choice(len(shares), len(home), p=shares / shares.sum()),
        rng.permutation(home),
    )
    habits = rng.gamma(4 * PLACES[kind]) + 1e-9
    habits = (habits / habits.sum(axis=1, keepdims=True)).cumsum(axis=1)
    logs_in = (rng.random(len(home)) < logins)[person] & (rng.random(len(person)) < 0.8)
    renewal = rng.choice([7, 30, 365], households, p=[0.15, 0.25, 0.6]) * DAY
    phase = rng.integers(365 * DAY, size=households)

    def events(device, time, login_rate):
        own, count = person[device], len(device)
        place = (rng.random(count)[:, None] > habits[device, :-1]).sum(axis=1)
        house = np.where(place == 4, friend[own], home[own])
        lease = house * 1000 + (time + phase[house]) // renewal[house]
        pool, cafe = rng.integers(households // 100 + 3, size=count), (home[own] + time // DAY) % 20
        number = np.choose(place, [lease, pool, office[own], cafe, lease]) * 4 + place % 4
        return pl.DataFrame(
            {"user": device, "ip": number, "account": own, "time": START + time}
        ).select(
            user=pl.format("device-{}", "user"),
            ip=pl.format("address-{}", "ip"),
            account=pl.when(pl.Series(logs_in[device] & (rng.random(count) < login_rate))).then(
                pl.format("account-{}", "account")
            ),
            time=pl.col("time").cast(pl.Datetime("us", "UTC")),
        )

    counts = rng.poisson(visits * days * rng.lognormal(-0.32, 0.8, len(person)))
    time = np.sort(rng.integers(days * DAY, size=counts.sum()))
    device = rng.permutation(np.arange(len(person)).repeat(counts))
    campaign, clicked = rng.integers(CAMPAIGNS, size=len(time)), rng.random(len(time)) < 0.05
    true = 0.15 + 0.03 * campaign
    impressions = events(device, time, 0.1).with_columns(
        id=pl.Series(np.arange(len(time))).cast(pl.String),
        campaign=pl.Series(campaign).cast(pl.String),
        kind=pl.Series(np.array(["phone", "laptop", "tablet"])[kind[device]]),
        clicked=clicked,
        true=true,
    )
    click = np.flatnonzero(clicked & (rng.random(len(time)) < true))
    first, owned = (
        person.searchsorted(person[device[click]]),
        np.bincount(person)[person[device[click]]],
    )
    elsewhere = first + (device[click] - first + 1) % owned
    # An order that follows a click on a phone is the likeliest to move.
    moves = rng.random(len(click)) < np.where(kind[device[click]] == 0, 0.5, 0.15)
    buyer = np.where(moves, elsewhere, device[click])
    delay = MINUTE + rng.exponential(5 * HOUR, len(click)).clip(max=DAY).astype(np.int64)
    orders = events(buyer, time[click] + delay, 0.9).with_columns(
        campaign=impressions["campaign"][click],
        event_id=impressions["id"][click],
        value=10.0,
        click=impressions["id"][click],
        another=buyer != device[click],
    )
    users = [f"device-{number}" for number in range(len(person))]
    devices = pl.DataFrame({"user": users, "person": person, "household": home[person]})
    return Market(
        devices, impressions, orders.filter(time[click] + delay < days * DAY).sort("time")
    )


def pairs_of(devices, column):
    """Those of the users that have the same value."""
    both = devices.select("user", column).unique().drop_nulls()
    both = both.join(both, column).filter(pl.col("user") < pl.col("user_right"))
    return set(both.select("user", "user_right").iter_rows())

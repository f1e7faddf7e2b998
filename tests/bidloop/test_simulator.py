import tomllib
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from bidloop.cli.commands.simulate import command
from bidloop.simulator import HELD_OUT, START, TUNING, WORLDS, Outage, World, logs, simulate
from bidloop.simulator.delivery import Delivery
from bidloop.simulator.market import Market
from bidloop.simulator.orders import Buyers, Orders
from bidloop_contract.durations import DAY, HOUR, MINUTE
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind

BUSY = replace(WORLDS["messy"], click_rate=0.4, conversion_rate=0.3, huge_orders=0)
KINDS = ("impressions", "clicks", "conversions")


def read(folder, name):
    return pl.read_parquet(folder / f"{name}.parquet").with_columns(
        pl.selectors.datetime().dt.epoch("us")
    )


def assert_chance(actual, expected, variance):
    assert abs(actual - expected) < 4 * variance**0.5


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("busy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "_CHUNK", 13_000)
        simulate(BUSY, folder, impressions=60_000, days=20, format="parquet")
    return folder


def test_the_truth_is_what_a_plain_join_of_the_logs_finds(busy):
    impressions, clicks, conversions = (read(busy, kind) for kind in KINDS)
    shown = impressions.group_by("id").agg(shown=pl.col("received").min())
    clicks = (
        clicks.group_by("id")
        .agg(clicked_at=pl.col("time").min(), joined=pl.col("received").min())
        .join(shown, on="id")
        .filter(pl.col("joined") <= pl.col("shown") + 10 * MINUTE)
    )
    revenue = (
        conversions.filter(event="purchase")
        .unique("event_id")
        .join(clicks, on="id")
        .filter((pl.col("time") - pl.col("clicked_at")).is_between(0, 7 * DAY))
        .group_by("id")
        .agg(found=pl.col("value").sum())
    )
    truth = read(busy, "truth")
    assert truth["id"].sort().equals(shown["id"].sort())
    closed = truth.filter(pl.col("time") < START + 12 * DAY).join(revenue, on="id", how="left")
    assert closed["clicked"].equals(closed["id"].is_in(clicks["id"].implode()))
    assert closed["converted"].equals(closed["found"].is_not_null())
    assert closed["revenue"].to_numpy() == pytest.approx(closed["found"].fill_null(0).to_numpy())


@pytest.mark.parametrize(
    ("label", "chance", "rate"), [("clicked", "p_click", 0.4), ("converted", "p_conversion", 0.3)]
)
def test_outcomes_follow_the_true_probabilities_and_the_base_rate(busy, label, chance, rate):
    truth = read(busy, "truth")
    rows = (truth if label == "clicked" else truth.filter("clicked")).sort(chance)
    assert rows[chance].mean() == pytest.approx(rate, rel=0.03)
    for part in rows.iter_slices(len(rows) // 4 + 1):
        assert_chance(
            part[label].sum(), part[chance].sum(), (part[chance] * (1 - part[chance])).sum()
        )


@pytest.mark.parametrize("delay", ["retail", "installs", "slow", "overnight"])
@pytest.mark.parametrize(("haste", "after_jump"), [(-1.0, False), (0.7, True)])
def test_expected_conversions_and_revenue_are_the_mean_of_many_draws(delay, haste, after_jump):
    count = 200_000
    orders = Orders(World(delay=delay, delay_jump=4, refunds=0.3, late_premium=1, huge_orders=0))
    buyers = Buyers(*(np.full(count, value) for value in (0.6, haste, after_jump, 10.0, 0.8)))
    drawn = orders.draw(buyers, np.random.default_rng(1)).filter(pl.col("delay") <= orders.window)
    revenue = drawn.group_by("click").agg(pl.col("value").sum())["value"]
    chance, worth = (column[0] for column in orders.expect(buyers))
    assert_chance(len(revenue), count * chance, count * chance * (1 - chance))
    assert_chance(revenue.mean(), worth, revenue.var() / len(revenue))


def test_retail_delays_follow_criteos_shares():
    world = World(repeat_orders=0, refunds=0)
    buyers = Buyers(*(np.full(50_000, value) for value in (1.0, 0.0, False, 10.0, 0.0)))
    hours = Orders(world).draw(buyers, np.random.default_rng(0))["delay"] / 3600
    shares = [(hours <= limit).mean() for limit in (1, 24, 72, 168, 336)]
    assert shares == pytest.approx([0.43, 0.57, 0.68, 0.80, 0.90], abs=0.01)


def test_logs_have_repeats_early_arrivals_and_bounded_disorder(busy):
    impressions, clicks, conversions = (read(busy, kind) for kind in KINDS)
    assert len(impressions) / impressions["id"].n_unique() == pytest.approx(1.1, abs=0.01)
    first = impressions.group_by("id").agg(shown=pl.col("received").min())
    assert clicks.join(first, on="id").filter(pl.col("received") < pl.col("shown")).height > 100
    assert set(conversions["event"]) == {"install", "purchase"}
    assert conversions["value"].min() < 0
    for log in (impressions, clicks, conversions):
        assert 0 < (log["received"].cum_max() - log["received"]).max() <= MINUTE / 2
        assert (log["time"] <= log["received"]).all()
        assert log["received"].max() <= START + 20 * DAY


def test_campaigns_launch_throughout_and_keep_their_advertiser(busy):
    truth = read(busy, "truth")
    assert (truth["launched"] <= truth["time"]).all()
    campaigns = truth.select("campaign", "advertiser", "launched").unique()
    assert campaigns["campaign"].is_unique().all()
    assert campaigns["launched"].min() < START < START + 15 * DAY < campaigns["launched"].max()


@pytest.mark.parametrize("advertiser", [None, "advertiser-0"])
def test_an_outage_only_holds_postbacks_back(tmp_path, advertiser):
    broken = replace(BUSY, outage=Outage("1d", "12h", advertiser))
    for name, world in {"sound": BUSY, "broken": broken}.items():
        simulate(world, tmp_path / name, impressions=5000, days=3, format="parquet")
    for name in ("impressions", "clicks", "truth"):
        assert read(tmp_path / "sound", name).equals(read(tmp_path / "broken", name))
    sound = read(tmp_path / "sound", "conversions")
    hit = pl.col("received").is_between(START + DAY, START + 36 * HOUR)
    if advertiser:
        theirs = read(tmp_path / "sound", "truth").filter(advertiser=advertiser)["id"]
        hit &= pl.col("id").is_in(theirs.implode())
    expected = sound.with_columns(
        received=pl.when(hit).then(START + 36 * HOUR).otherwise("received")
    )
    assert sound.filter(hit).height > 10
    assert read(tmp_path / "broken", "conversions").sort(pl.all()).equals(expected.sort(pl.all()))


def test_waiting_events_do_not_keep_their_chunk_in_memory():
    delivery = Delivery(Kind.CLICK, World(), end=10**9)
    ids = "a-long-auction-id-" + pl.Series(range(50_000)).cast(pl.String)
    delivery.send(
        pl.DataFrame({"id": ids, "time": np.arange(50_000) * 1000}), np.random.default_rng(0)
    )
    delivery.collect(49_990_000)
    waiting = delivery.collect(None)
    held = waiting.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size()
    assert 0 < held < 1000 * len(waiting)


def test_the_seed_decides_the_bytes(tmp_path):
    def written(name, seed):
        folder = simulate("messy", tmp_path / name, impressions=2000, seed=seed).parent
        return [(folder / f"{kind}.csv").read_bytes() for kind in KINDS]

    assert written("a", 1) == written("b", 1) != written("c", 2)


def test_a_field_count_gives_exactly_that_many_categorical_fields(tmp_path):
    config = simulate("retail", tmp_path, impressions=10, fields=24)
    table = tomllib.loads(config.read_text())["impressions"]
    assert set(table) == {"files", "features"}
    fields = {"campaign", *table["features"]}
    assert len(fields) == 24
    assert fields <= set(pl.read_csv(tmp_path / "impressions.csv").columns)


@pytest.mark.parametrize(
    ("name", "spread"), [("additive", 0), ("two-way", 0.8), ("three-way", 0.9)]
)
def test_interactions_have_their_stated_strength(name, spread):
    def log_odds(world):
        market, rng = Market(world, 7, None, seed=0), np.random.default_rng(0)
        p_click = market.draw(market.time_at(rng.random(20_000)), rng).p_click
        return np.log(p_click / (1 - p_click))

    extra = log_odds(WORLDS[name]) - log_odds(World(two_way=0, three_way=0))
    assert extra.std() == pytest.approx(spread, abs=0.12)


def test_held_out_worlds_are_apart_from_tuning_ones_and_the_help_names_them_all():
    assert len({WORLDS[name] for name in TUNING + HELD_OUT}) == len(TUNING + HELD_OUT)
    assert all(name in command.help for name in WORLDS)


def test_real_logs_are_never_overwritten_but_a_simulation_is(tmp_path):
    (tmp_path / "clicks.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        simulate("retail", tmp_path, impressions=10)
    assert (tmp_path / "clicks.csv").read_text() == "mine"
    for _ in range(2):
        result = CliRunner().invoke(command, ["--out", tmp_path / "new", "--impressions", "1"])
        assert result.stdout == f"{tmp_path / 'new' / 'bidloop.toml'}\n"


@pytest.mark.parametrize(
    ("world", "arguments", "message"),
    [
        ("moon", {}, "Choose from retail"),
        ("retail", {"impressions": 0}, "impressions must be"),
        ("retail", {"days": float("nan")}, "days must be"),
        ("retail", {"fields": 3}, "fields must be from 8"),
        ("retail", {"seed": -1}, "seed must be"),
        (World(outage=Outage("1d", "1h", "nobody")), {}, "no advertiser"),
        (World(delay="slow", conversion_rate=0.9), {}, "Lower conversion_rate"),
    ],
)
def test_impossible_requests_are_named(tmp_path, world, arguments, message):
    with pytest.raises(InputError, match=message):
        simulate(world, tmp_path, **arguments)


@pytest.mark.parametrize("knob", [{"click_rate": 2}, {"delay": "fast"}, {"disorder": "soon"}])
def test_a_world_checks_its_knobs(knob):
    with pytest.raises(InputError, match="world"):
        World(**knob)

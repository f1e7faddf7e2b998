"""More values than the learner keeps to itself: eviction, shedding, and what a version keeps."""

import numpy as np
import polars as pl
import pytest

import bidloop
from agents.joiner.encoding import encode
from bidloop.bidder import Model
from bidloop_contract.durations import HOUR
from bidloop_contract.events.kinds import Kind
from online_models.kalman import WEIGHT
from online_models.shards.runs import FACTS, Part, Run
from online_models.shards.server import ParameterServer, Pull, Push
from online_models.slot_table import SWEEPS_TO_FORGET
from tests.support.many_values import START, many_values
from tests.support.stages import backtest, drive, read_logs, variant

NEVER = '[publish]\nevery = "never"\n'


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return many_values(tmp_path_factory.mktemp("many"), rows=12_000, sites=1500, days=0.25)


def learned(logs, features, **options):
    config = variant(logs[0], f"{NEVER}[features]\nsize = 1048576\n{features}")
    return drive(*read_logs(config), **options)


def expected_loss(truth, predicted):
    truth = np.asarray(truth)
    return -np.mean(truth * np.log(predicted) + (1 - truth) * np.log1p(-predicted))


def click_loss(logs, run):
    """Its excess over the truth's, in the second half."""
    truth, predicted = logs[1]["truth"][6000:].to_numpy(), run.predictions["predictions"][6000:, 0]
    return expected_loss(truth, predicted) - expected_loss(truth, truth)


@pytest.fixture(scope="module")
def whole(logs):
    return learned(logs, "")


@pytest.fixture(scope="module")
def evicting(logs):
    return learned(logs, "working_set = 1000")


def test_evicted_weights_come_back(logs, whole, evicting):
    values = evicting.learner.summary()["values"]
    assert values["in_memory"] < 2000 and values["evicted"] > 11_000 and not values["shed"]
    assert whole.learner.summary()["values"]["evicted"] == 0
    assert click_loss(logs, evicting) == pytest.approx(click_loss(logs, whole), rel=0.03)


def test_at_capacity_the_least_useful_values_are_shed_and_that_is_said(logs, whole):
    run = learned(logs, "working_set = 1000\ncapacity = 3000")
    summary = run.learner.summary()
    assert summary["values"]["evicted"] <= 3000 and summary["values"]["shed"] > 8000
    assert "raise capacity" in summary["problems"][0]
    assert click_loss(logs, run) < 1.1 * click_loss(logs, whole)


@pytest.mark.parametrize(
    "features",
    [
        'crosses = [["campaign", "site"]]\ncapacity = 10000',
        'crosses = [["site", "device"]]\nexact = ["site"]\nsizes = { site = 4096, device = 16 }',
        'min_count = 2\nforget_after = "6h"\nsizes = { device = 1200 }',
    ],
)
def test_eviction_does_not_depend_on_batches_partitions_or_restarts(logs, features):
    features = f"working_set = 1000\n{features}"
    one, cut = (
        learned(logs, features),
        learned(logs, features, partitions=2, batches=9, restarts=0.3),
    )
    assert one.learner.summary()["values"]["evicted"] > 0
    assert one.learner.weights_sha256() == cut.learner.weights_sha256()
    assert one.predictions.tobytes() == cut.predictions.tobytes()


def test_counting_towards_min_count_takes_bounded_memory(logs):
    table = learned(logs, "working_set = 1000\nmin_count = 3").learner.funnel.table
    counted = table.state()["entries"]["row"] < 0
    assert 0 < counted.sum() < 2000 and len(table.rows_of(table.layout.fields[1])) > 20


def test_evicted_values_are_forgotten_too(logs):
    funnel = learned(logs, "working_set = 1000").learner.funnel
    for _ in range(SWEEPS_TO_FORGET):
        funnel.forget_stale()
    assert len(funnel.evicted) > 11_000
    funnel.forget_stale()
    assert len(funnel.evicted) == 0


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ("[model]\nfactors = 4", True),
        ("sizes = { device = 999999 }", False),
    ],
)
def test_a_change_keeps_the_evicted_weights_that_still_mean_the_same(logs, change, kept):
    tables = f"{NEVER}[features]\nworking_set = 1000\n"
    plan, frames = read_logs(variant(logs[0], tables))
    early = {kind: own.filter(pl.col("received") < START + HOUR) for kind, own in frames.items()}
    later = read_logs(variant(logs[0], tables + change))[0]
    funnel = drive(plan, early).learner.changed(later, []).funnel
    events = encode(later.joining, Kind.IMPRESSION, frames[Kind.IMPRESSION][:500], keep_ids=False)
    unsighted = np.zeros(500, bool)
    batch = funnel.look_up(
        events.features, events.time, events.time, unsighted, events.texts, np.zeros(500)
    )
    weights = funnel.click.model.weights.table[batch.rows[:, 2], WEIGHT]
    assert np.count_nonzero(weights) == (500 if kept else 0)


def test_a_server_answers_with_each_keys_latest_row():
    rng, server, runs, latest = np.random.default_rng(0), ParameterServer(), [], {}
    for turn in range(8):
        keys = np.unique(rng.integers(1, 200, 60)).astype(np.uint64)
        at = np.flatnonzero(rng.random(len(keys)) < 0.5).astype(np.int32)
        part = Part(at, rng.random((len(at), 2), np.float32))
        latest |= dict.fromkeys(keys.tolist()) | dict(
            zip(keys[at].tolist(), part.rows.tolist(), strict=True)
        )
        merged = runs[-2:] if turn % 3 == 2 else []
        push = Push(merged, Run(keys, np.zeros(len(keys), FACTS), {"w": part}), 0, -1, ["w"], 999)
        runs = [*runs[: len(runs) - len(merged)], server.ask({0: push})[0][0].name]
    run = server.ask({0: Pull(runs, np.arange(1, 300, dtype=np.uint64), -1)})[0]
    at, rows = run.parts["w"]
    assert latest == dict.fromkeys(run.keys.tolist()) | dict(
        zip(run.keys[at].tolist(), rows.tolist(), strict=True)
    )


def test_a_version_leaves_out_noise_and_fits_its_limit(tmp_path):
    config, _ = many_values(tmp_path, rows=120_000, sites=8000, days=0.5)
    rows = pl.read_parquet(tmp_path / "impressions-0.parquet")[:5000]
    asked = rows.select("campaign", "site", pl.col("time").dt.epoch("s"), device=pl.lit("new"))
    sizes, losses = [], []
    for tables in ("[net]\nslimming = 0", "", 'max_size = "250kB"'):
        tables = f'[features]\nsize = 4194304\n[publish]\nevery = "1d"\n{tables}'
        version = backtest(variant(config, tables), tmp_path / "out")["versions"][-1]
        model = Model.load(tmp_path / "out" / "models" / str(version["version"]))
        sizes.append(version["size"]["bytes"])
        losses.append(expected_loss(rows["truth"], model.score(asked.to_dicts())["p_click"]))
    assert sizes[0] > 10 * sizes[1] > 10 * 250_000 >= 10 * sizes[2] > 10 * 200_000
    assert losses[1] < 1.0005 * losses[0] and losses[2] < 1.005 * losses[0]


def test_a_version_keeps_the_rare_values_that_hold_the_clicks():
    rng, app = np.random.default_rng(0), np.arange(100_000) % 9
    app[::100] = rng.integers(10, 510, 1000)
    good = (app >= 10) & (app < 40)
    clicked = rng.random(len(app)) < np.where(good, 0.5, 0.0005)
    rows, rates = pl.DataFrame({"app": app, "clicked": clicked}), []
    for net in ({"slimming": 0}, {}):
        tables = {"impressions": {"features": ["app"], "clicked": "clicked"}, "net": net}
        result = bidloop.backtest(tables, impressions=rows)
        rates.append(
            Model.load(result.out).score([{"app": n} for n in app[good & clicked]]).p_click
        )
    assert rates[1] == pytest.approx(rates[0], rel=0.05)

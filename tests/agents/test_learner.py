"""The promises: the same weights however events are cut up, and no look-ahead."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from agents.learner.merge import GapError
from agents.learner.snapshots import Snapshot
from agents.learner.stage import Learner
from bidloop.simulator import START, WORLDS, Outage, simulate
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from online_models.teacher import HEADS
from streams.examples import ExampleBatch
from tests.support.stages import drive, read_logs, variant

WORLD = replace(
    WORLDS["messy"],
    click_rate=0.5,
    conversion_rate=0.4,
    conversion_window="3d",
    campaigns=6,
    advertisers=3,
    campaign_days=0.5,
    outage=Outage("12h", "3h"),
)
STOCK = '[model]\nkind = "river"\nriver = "linear_model.LogisticRegression"'


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = simulate(WORLD, tmp_path_factory.mktemp("logs"), impressions=12_000, days=1, seed=3)
    eventful = 'min_count = 2\nforget_after = "2h"\ncrosses = [["campaign", "device"]]'
    text = path.read_text().replace("[features]", f"[features]\n{eventful}")
    path.write_text(text.replace('"3d"', '"14h"\nbuckets = ["15m", "1h", "4h"]'))
    return path


@pytest.fixture(scope="module")
def logs(config):
    return read_logs(config)


@pytest.fixture(scope="module")
def whole(logs):
    return drive(*logs)


@pytest.mark.slow
@pytest.mark.parametrize(("partitions", "batches"), [(1, 40), (3, 12)])
def test_batches_partitions_and_restarts_change_nothing(logs, whole, partitions, batches):
    run = drive(*logs, partitions=partitions, batches=batches, restarts=0.3, seed=partitions)
    assert whole.learner.summary()["outages"], "the log is meant to exercise the outage guard"
    assert run.learner.weights_sha256() == whole.learner.weights_sha256()
    assert run.counts == whole.counts
    assert run.predictions.tobytes() == whole.predictions.tobytes()
    assert [snapshot.to_bytes() for snapshot in run.snapshots] == [
        snapshot.to_bytes() for snapshot in whole.snapshots
    ]


@pytest.mark.parametrize(
    "tables",
    [
        '[model]\ndelay = "fnw"\nkind = "lr"',
        '[model]\ndelay = "es-dfm"\nkeep_negatives = 0.5',
        pytest.param(STOCK, marks=pytest.mark.slow),
    ],
)
def test_other_models_are_as_repeatable(config, whole, tables):
    logs = read_logs(variant(config, tables))
    at_once, in_pieces = drive(*logs), drive(*logs, partitions=2, batches=5, restarts=0.5)
    assert in_pieces.learner.weights_sha256() == at_once.learner.weights_sha256()
    assert at_once.learner.weights_sha256() != whole.learner.weights_sha256()


@pytest.mark.slow
def test_publishing_does_not_touch_the_weights(config, whole):
    silent = drive(*read_logs(variant(config, '[publish]\nevery = "never"')))
    assert silent.learner.weights_sha256() == whole.learner.weights_sha256()
    assert not silent.snapshots


@pytest.mark.slow
@pytest.mark.parametrize("hours", [0.3, 13.1, 20])
def test_deleting_the_future_changes_no_earlier_prediction(logs, whole, hours):
    plan, frames = logs
    end = START + int(hours * HOUR)
    past = drive(plan, {kind: f.filter(pl.col("received") <= end) for kind, f in frames.items()})
    assert len(past.predictions) > 50
    assert past.predictions.tobytes() == whole.predictions[: len(past.predictions)].tobytes()


def test_a_cut_holds_the_past_and_its_gate_the_next_quarter(whole):
    scheduled = [snapshot for snapshot in whole.snapshots if snapshot.cause == "schedule"]
    assert [snapshot.time for snapshot in scheduled] == list(
        range(START + 2 * HOUR, START + DAY, 2 * HOUR)
    )
    for snapshot in whole.snapshots:
        assert (
            max(
                snapshot.traffic.due.max(),
                snapshot.seen["p_click"].due.max(),
                snapshot.seen["p_conversion"].due.max(),
            )
            <= snapshot.time
        )
        assert (
            snapshot.time
            < snapshot.unseen["p_click"].due.min()
            <= snapshot.unseen["p_click"].due.max()
            <= snapshot.time + HOUR // 2
        )


def test_a_snapshot_scores_as_the_online_models_do(logs):
    plan, frames = logs
    last = frames[Kind.IMPRESSION].tail(300).unique("id")
    end = START + DAY + 1  # off the grid, so that no upkeep follows
    # Long after the log, nothing is learned between the last cut and these rows.
    fresh = last.with_columns(id=pl.col("id") + "'", received=end + DAY)
    plan = replace(plan, features=plan.features.model_copy(update={"forget_after": None}))
    plan = replace(plan, net=plan.net.model_copy(update={"slimming": 0}))
    run = drive(plan, frames | {Kind.IMPRESSION: pl.concat([frames[Kind.IMPRESSION], fresh])})
    snapshot = Snapshot.from_bytes(run.learner.final_snapshot().to_bytes())
    snapshot = snapshot.crossed(plan.layout)
    traffic = snapshot.traffic[snapshot.traffic.due == end + DAY]
    assert len(traffic) == len(fresh)
    for column, head in enumerate(HEADS):
        scores = snapshot.teacher.heads[head].score(snapshot.teacher.rows_of(traffic.slots))
        np.testing.assert_allclose(scores, traffic.scores[:, column], atol=2e-5)


@pytest.mark.slow
def test_a_skipped_range_teaches_nothing(logs):
    plan, frames = logs
    start, end = START + 5 * HOUR, START + 8 * HOUR
    inside = pl.col("received").is_between(start + HOUR, end - HOUR)
    broken = frames | {Kind.CLICK: frames[Kind.CLICK].filter(~inside)}

    def click_rate_afterwards(frames, skips):
        run = drive(plan, frames, prepare=lambda learner: learner.skips.extend(skips))
        made = run.predictions[(run.predictions["scored_at"] - end + HOUR) // HOUR == 0]
        return made["predictions"][:, 0].mean()

    sound = click_rate_afterwards(frames, [(start, end)])
    # Not exactly: how many events pass decides when the priors are tuned.
    assert click_rate_afterwards(broken, [(start, end)]) == pytest.approx(sound, rel=0.005)
    assert click_rate_afterwards(broken, []) < 0.95 * sound


def test_a_gap_in_a_joiners_rows_stops_the_learner(logs):
    with pytest.raises(GapError, match="joiner 1 continues at its row 5"):
        Learner(logs[0], 2).push(ExampleBatch(1, 5, 0, logs[0].joining.no_examples))


def test_a_stock_models_pickle_is_read_only_from_the_workers_own_directory(config):
    plan, _ = read_logs(variant(config, STOCK))
    with pytest.raises(InputError, match="own directory"):
        Learner.from_bytes(plan, Learner(plan, 1).to_bytes())

import json
from dataclasses import replace

import numpy as np
import pytest

from agents.publisher import stage as publishing
from agents.publisher.stage import Publisher
from bidloop.bidder.scoring.scorer import Scorer
from bidloop_contract.arrays import pack, unpack
from bidloop_contract.errors import InputError
from online_models.distillation.settings import NetSettings
from online_models.teacher import HEADS
from tests.support.snapshots import Toy, spoiled


def test_a_version_is_what_a_bidder_accepts_and_scores_as_the_decision_does():
    toy = Toy(triple=0.5)
    publisher = Publisher(toy.plan)
    publisher.next_version = 7
    decision = publisher.consider(toy.snapshot())
    decision.version.verify_checksum()
    manifest = decision.version.manifest
    assert (manifest.version, manifest.horizon, publisher.next_version) == (7, "7d", 8)
    assert manifest.trained_until == decision.record["time"] == "2024-10-04T02:00:00Z"
    assert manifest.categorical == ["campaign", "a", "b", "c", "site", "tags", "tags", "tags"]
    texts = {text for row in manifest.examples for text in row.categorical}
    assert texts & {"spring", "autumn", "winter"}
    assert not all(text.isascii() for text in texts)
    assert set(manifest.examples[0].categorical) == {""}
    served = Scorer(decision.version).run(toy.rows)
    np.testing.assert_allclose(
        decision.model.score(toy.slots, HEADS).T, [served[h] for h in HEADS], rtol=1e-5
    )
    assert json.loads(json.dumps(decision.record, allow_nan=False)) == decision.record


def test_a_restart_between_cuts_changes_no_version():
    toy = Toy(triple=0.5, dropout=0.1)
    steady, restarted = Publisher(toy.plan), Publisher(toy.plan)
    for _ in range(3):
        snapshot = toy.snapshot(2000)
        restarted = Publisher.from_bytes(toy.plan, restarted.to_bytes())
        assert restarted.consider(snapshot).version == steady.consider(snapshot).version is not None
    assert (
        Publisher.from_bytes(toy.plan, steady.to_bytes()).contributions() == steady.contributions()
    )


def test_the_net_starts_afresh_when_its_shape_is_changed():
    toy = Toy()
    publisher = Publisher(toy.plan)
    publisher.consider(toy.snapshot(1000))
    plan = replace(toy.plan, net=NetSettings(hidden=(16,), embedding=3))
    decision = Publisher.from_bytes(plan, publisher.to_bytes()).consider(toy.snapshot(1000))
    assert decision.record["version"] == 2


def test_state_of_another_format_is_refused():
    plan = Toy().plan
    arrays, facts = unpack(Publisher(plan).to_bytes())
    with pytest.raises(InputError, match="has format 99"):
        Publisher.from_bytes(plan, pack(arrays, facts | {"format": 99}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: -3 * weights, "p_click has a log loss of"),
        (lambda weights: np.append(weights[:-1], np.nan).astype(np.float32), "not finite"),
        (lambda weights: np.sign(weights) * np.float32(3e38), "not finite"),
    ],
)
def test_a_bad_candidate_is_held_with_its_reason_and_the_next_sound_one_passes(change, reason):
    toy = Toy()
    publisher = Publisher(toy.plan)
    publisher.consider(toy.snapshot(1000))
    held = publisher.consider(spoiled(toy.snapshot(1000), "p_click", change))
    assert (held.version, held.record["version"], held.record["published"]) == (None, None, False)
    assert reason in held.record["reason"]
    json.dumps(held.record, allow_nan=False)
    assert publisher.consider(toy.snapshot(1000)).record["version"] == 2


@pytest.mark.slow
def test_a_net_that_was_fed_false_labels_is_held_and_then_recovers():
    toy = Toy(sample=4000)
    publisher = Publisher(toy.plan)
    publisher.consider(toy.snapshot())
    snapshot = toy.snapshot()
    inverted = replace(snapshot.seen["p_click"], label=1 - snapshot.seen["p_click"].label)
    seen = {**snapshot.seen, "p_click": inverted}
    assert publisher.consider(replace(snapshot, seen=seen)).version is None
    later = [publisher.consider(toy.snapshot()) for _ in range(publishing.HOLDS_BEFORE_RESTART)]
    actual = toy.snapshot(20_000).seen["p_click"].label.mean()
    ratio = later[-1].model.score(toy.slots, ["p_click"]).mean() / actual
    assert ratio == pytest.approx(1, abs=0.15)


def test_after_a_rollback_the_gate_compares_with_the_version_that_bidders_hold():
    toy = Toy()
    bad = (
        Publisher(toy.plan)
        .consider(spoiled(toy.snapshot(1000), "p_click", lambda w: -3 * w))
        .version
    )
    publisher = Publisher(toy.plan)
    publisher.serve(bad)
    figures = publisher.consider(toy.snapshot(1000)).record["heads"]["p_click"]
    assert figures["log_loss_in_service"] > 1.1 * figures["log_loss"]


def test_a_head_is_published_only_once_labels_have_taught_it():
    toy = Toy()
    publisher = Publisher(toy.plan)
    for rows in (0, 40):
        assert "too few labels" in publisher.consider(toy.snapshot(rows, 0)).record["reason"]
    assert publisher.contributions() == []
    outputs = [publisher.consider(toy.snapshot(40, 0)).version.manifest.outputs for _ in range(2)]
    assert outputs == [["p_click", "expected_value"], [*HEADS, "expected_value"]]


def test_the_end_of_a_tiny_log_still_gives_a_version():
    toy = Toy()
    assert Publisher(toy.plan).consider(toy.snapshot(1, 0, cause="end")).record["version"] == 1


def test_a_model_that_cannot_be_cut_to_its_size_is_held():
    toy = Toy()
    plan = replace(toy.plan, publish=toy.plan.publish.model_copy(update={"max_size": 1000}))
    assert "[publish] is 1,000" in Publisher(plan).consider(toy.snapshot(500)).record["reason"]


def test_the_field_that_matters_most_leads_the_contributions():
    toy = Toy()
    toy.teacher.heads["value"].weights[toy.teacher.slots == toy.slots[0, 2]] += 2
    publisher = Publisher(toy.plan)
    publisher.consider(toy.snapshot(1000))
    first, *others = [row for row in publisher.contributions() if row["head"] == "value"]
    assert (first["field"], first["mean_abs"]) == ("b", pytest.approx(1, abs=0.25))
    assert len(others) == len(toy.plan.layout.fields) - 1

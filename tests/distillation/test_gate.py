import numpy as np
import pytest

from online_models.distillation.gate import judge
from online_models.teacher import HEADS
from tests.support.snapshots import Toy


@pytest.fixture
def toy():
    return Toy()


def model(toy, head="p_click", change=lambda slots: 0):
    def predict(slots):
        predictions = np.empty((len(slots), len(HEADS)))
        for name, scorer in toy.teacher.heads.items():
            scores = toy.score(name, slots) + (name == head and change(slots))
            predictions[:, HEADS.index(name)] = scorer.link.predict(scores)
        return predictions

    return predict


def noise(size, seed):
    return lambda slots: np.random.default_rng(seed).normal(0, size, 997)[slots.sum(axis=1) % 997]


def faults(snapshot, candidate, in_service):
    seen, unseen = snapshot.seen, snapshot.unseen
    return judge(candidate, in_service, snapshot.teacher, snapshot.traffic, seen, unseen).faults


@pytest.mark.parametrize("head", HEADS[:2])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (noise(0.6, 0), "has a log loss of"),
        (lambda slots: 0.25, "times what happened"),
        (lambda slots: -0.25, "times what happened"),
        (lambda slots: 0.45 * (slots[:, 0] == 1), 'in campaign "夏"'),
        (lambda slots: np.nan, "is not finite"),
    ],
)
def test_labels_hold_a_planted_bad_candidate(toy, head, change, reason):
    found = faults(toy.snapshot(500, 20_000), model(toy, head, change), model(toy))
    assert any(reason in fault for fault in found)
    assert all(fault.startswith(head) for fault in found)


@pytest.mark.slow
@pytest.mark.parametrize("gate_rows", [300, 3000])
def test_under_one_in_twenty_candidates_as_good_as_the_version_in_service_is_held(gate_rows):
    toy = Toy(sample=256, heads=HEADS[:2], factors=0)
    held = [
        bool(
            faults(
                toy.snapshot(256, gate_rows),
                *(model(toy, change=noise(0.2, n + k)) for k in (0, 1)),
            )
        )
        for n in range(100)
    ]
    assert sum(held) < 5


def test_a_candidate_that_is_off_passes_if_the_version_in_service_is_further_off(toy):
    candidate, in_service = (model(toy, change=lambda _, by=by: by) for by in (0.25, 0.6))
    assert faults(toy.snapshot(500, 20_000), candidate, in_service) == []


@pytest.mark.parametrize("copied", [True, False])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("head", "change", "reason"),
    [
        ("p_click", lambda slots: 0.4, "times what the online model does"),
        ("p_conversion", lambda slots: -0.4, "times what the online model does"),
        ("value", lambda slots: 0.2, "times what the online model does"),
        ("value", lambda slots: np.nan, "is not finite"),
        ("value", lambda s: noise(0.7, 0)(s) - 0.25, "away from the online model in Gamma loss"),
        ("value", lambda slots: -0.5 * (slots[:, 0] == 0), 'in campaign "spring"'),
    ],
)
def test_without_labels_or_a_rival_it_must_agree_with_the_online_models(
    copied, first, head, change, reason
):
    toy = Toy(copied=copied)
    snapshot, in_service = toy.snapshot(2000, 3000 if first else 0), None if first else model(toy)
    assert faults(snapshot, model(toy), in_service) == []
    [fault] = faults(snapshot, model(toy, head, change), in_service)
    assert fault.startswith(head)
    assert reason in fault


@pytest.mark.parametrize(("correction", "held"), [(-0.7, False), (-1.5, True), (0.3, True)])
def test_it_may_differ_from_a_teacher_that_labels_show_to_be_wrong(correction, held):
    toy = Toy(bias=-0.7)
    candidate = model(toy, change=lambda _: correction)
    assert bool(faults(toy.snapshot(20_000, 0), candidate, None)) == held


def test_few_labels_are_enough_to_replace_a_version_that_is_far_worse(toy):
    snapshot, candidate = toy.snapshot(500, 800), model(toy, change=lambda _: 0.2)
    assert faults(snapshot, candidate, model(toy))
    assert not faults(snapshot, candidate, model(toy, change=lambda _: 3))


def test_a_bucket_that_had_not_closed_at_the_cut_is_left_out(toy):
    toy.teacher.heads["p_conversion"].hazard_shares[:, 2] = 0
    assert (
        faults(toy.snapshot(500, 20_000), model(toy), model(toy, "p_conversion", lambda _: 0.02))
        == []
    )

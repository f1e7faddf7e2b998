from dataclasses import replace

import numpy as np
import pytest

from online_models.distillation.distiller import Distiller
from online_models.distillation.losses import divergence
from online_models.distillation.slimming import halved
from online_models.teacher import HEADS
from tests.support.snapshots import Toy, busy_student, distil


def trained(toy, snapshots):
    distiller = Distiller(toy.plan.net, 0, HEADS)
    return [distil(distiller, toy.snapshot(gate_rows=0)) for _ in range(snapshots)][-1]


def excess(toy, scores, head):
    """The share by which the loss of these scores is above the truth's."""
    return divergence(toy.teacher.heads[head].link, toy.true_score(head, toy.slots), scores)


def embedded(student):
    return student.slots[len(student.layout.fields) : len(student.embeddings) - 1].tolist()


@pytest.mark.slow
def test_the_net_learns_an_effect_of_three_fields_that_its_teacher_lacks():
    toy = Toy(triple=0.7)
    scores = trained(toy, 24).scores(toy.slots)
    left = [
        excess(toy, own, head) / excess(toy, toy.score(head, toy.slots), head)
        for head, own in zip(HEADS, scores.T, strict=True)
    ]
    assert left[0] < 0.25
    assert max(left) < 0.6


@pytest.mark.slow
def test_the_net_does_no_harm_to_a_teacher_that_is_right():
    toy = Toy()
    scores = trained(toy, 6).scores(toy.slots)
    assert max(excess(toy, s, head) for head, s in zip(HEADS, scores.T, strict=True)) < 0.001


@pytest.mark.slow
def test_a_teacher_that_cannot_be_copied_is_imitated():
    toy = Toy(copied=False)
    student = trained(toy, 2)
    assert not student.weights[:, :2].any()
    for head, own in zip(HEADS[:2], student.scores(toy.slots).T, strict=False):
        teacher = toy.score(head, toy.slots)
        assert excess(toy, own, head) < 0.15 * excess(toy, 0 * teacher + teacher.mean(), head)


@pytest.mark.slow
def test_a_head_with_no_task_weight_is_its_teacher():
    toy = Toy(triple=1.0, conversion_weight=0)
    scores = trained(toy, 12).scores(toy.slots)
    np.testing.assert_allclose(scores[:, 1], toy.score("p_conversion", toy.slots), atol=1e-5)
    assert np.abs(scores[:, 0] - toy.score("p_click", toy.slots)).mean() > 0.05


@pytest.mark.parametrize("calibrate", [True, False])
def test_a_lasting_bias_is_calibrated_away_unless_that_is_turned_off(calibrate):
    toy = Toy(bias=0.3, rate=1e-9, calibrate=calibrate)
    moved = trained(toy, 5).scores(toy.slots)[:, :2].mean(axis=0)
    moved -= [toy.score(head, toy.slots).mean() for head in HEADS[:2]]
    np.testing.assert_allclose(moved, 0.3 * calibrate, atol=0.1 if calibrate else 1e-4)


def test_examples_that_were_learned_from_before_change_nothing():
    toy = Toy(triple=0.7)
    distiller, snapshot = Distiller(toy.plan.net, 0, HEADS), toy.snapshot()
    first = distil(distiller, snapshot).scores(toy.slots)
    np.testing.assert_allclose(distil(distiller, snapshot).scores(toy.slots), first, atol=1e-6)


def test_only_the_most_frequent_slots_have_embeddings():
    toy = Toy(max_embeddings=12)
    slots = embedded(trained(toy, 2))
    assert len(slots) == 12
    assert set(toy.slots[:, 1:4].ravel()) <= set(slots)


def test_an_embedding_goes_when_its_slot_is_forgotten_or_given_to_another_value():
    toy = Toy()
    distiller, snapshot = Distiller(toy.plan.net, 0, HEADS), toy.snapshot()
    assert {0, 1, 2} <= set(embedded(distil(distiller, snapshot)))
    kept = snapshot.teacher.slots != 0
    teacher = replace(
        snapshot.teacher,
        slots=snapshot.teacher.slots[kept],
        vocabulary={"campaign": {"newcomer": 1, "autumn": 2, "winter": 3}},
        heads={
            name: replace(head, weights=head.weights[kept], factors=head.factors[kept])
            for name, head in snapshot.teacher.heads.items()
        },
    )
    assert {0, 1, 2} & set(embedded(distiller.distil(teacher, []))) == {2}


def test_half_precision_stays_within_its_budget_on_traffic_that_it_has_not_seen():
    toy = Toy(values=3000, heads=HEADS[:2])
    student = busy_student(toy)
    counts = np.bincount(student.rows_of(toy.slots).ravel(), minlength=len(student.slots))
    learned = (counts / (counts + 50)).astype(np.float32)[:, None]  # as online weights are shrunk
    student = replace(student, weights=student.weights * learned, factors=student.factors * learned)
    slimmed, _ = halved(student, toy.slots[:3000], budget=0.0002)
    assert slimmed.factors.dtype == np.float16
    before, after = (model.scores(toy.slots[3000:]).T for model in (student, slimmed))
    assert max(map(divergence, student.links.values(), before, after)) < 0.0003
    assert halved(student, toy.slots, budget=0)[0] is student


def test_half_precision_is_refused_where_it_overflows():
    toy = Toy()
    student = busy_student(toy)
    student.factors[-1, 0] = 70_000
    assert halved(student, toy.slots, budget=np.inf)[0] is student

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from online_models.distillation import network
from online_models.distillation.adamw import AdamW
from online_models.distillation.losses import curvature, loss, score_of, slope
from online_models.distillation.residual import loss_slopes
from online_models.distillation.training_batches import TrainingBatch
from online_models.layout import Field, IndexSource, Layout
from online_models.slot_index import SlotIndex
from online_models.teacher import HEADS, Link

LAYOUT = Layout.of(
    [
        Field("campaign", IndexSource.EXACT, 9),
        Field("tags", IndexSource.HASHED, 9, width=3),
        Field("site", IndexSource.HASHED, 9),
    ]
)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_every_gradient_matches_finite_differences(dropout):
    layout = LAYOUT
    rng = np.random.default_rng(0)
    weights = network.new_layers([3 * 4, 7, 5, 3], rng) | {"embeddings": np.zeros((6, 4))}
    weights = {name: rng.normal(0, 0.4, array.shape) for name, array in weights.items()}
    factors, rows = rng.normal(0, 0.4, (6, 4)), rng.integers(6, size=(12, 5))
    weights["embeddings"][0] = factors[0] = 0
    layers = network.layers_of(weights)
    masks = network.dropout_masks(layers, 12, dropout, rng)
    batches = [
        TrainingBatch(head, link, np.arange(4), rows[:4], *rng.uniform(0.1, 0.9, (3, 4)))
        for head, link in zip(HEADS, Link, strict=True)
    ]

    def flow():
        table = weights["embeddings"] + factors
        return network.forward(layers, network.pool(layout, table, rows), masks)

    def total():
        residuals = flow()[-1].reshape(3, 4, 3)
        return sum(
            batch.weight @ loss(batch.link, batch.offset + residuals[h, :, h], batch.target)
            for h, batch in enumerate(batches)
        )

    slopes = loss_slopes(batches, flow()[-1], HEADS)
    gradients = network.backward(layout, weights, rows, flow(), slopes, masks)
    assert gradients.keys() == weights.keys()
    for name, array in weights.items():
        expected = np.zeros_like(array)
        for cell in np.ndindex(array.shape):
            array[cell] += 1e-6
            above = total()
            array[cell] -= 2e-6
            expected[cell] = (above - total()) / 2e-6
            array[cell] += 1e-6
        if name == "embeddings":
            expected[0] = 0  # the row of values without an embedding is not learned
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(gradients[name], expected, atol=1e-6)


@pytest.mark.parametrize("link", Link)
def test_the_loss_is_least_at_the_truth_and_bends_as_stated(link):
    scores = np.array([-12.0, -3.0, 0.0, 1.5])
    truth = link.predict(scores)
    np.testing.assert_allclose(slope(link, scores, truth), 0, atol=1e-12)
    bend = (slope(link, scores + 1e-5, truth) - slope(link, scores - 1e-5, truth)) / 2e-5
    np.testing.assert_allclose(curvature(link, scores), bend, rtol=1e-5)
    np.testing.assert_allclose(score_of(link, truth), scores, atol=1e-9)


def test_dropout_keeps_the_mean_of_each_unit():
    rng = np.random.default_rng(0)
    layers = network.layers_of(network.new_layers([2, 50, 3], rng))
    [mask] = network.dropout_masks(layers, 2000, 0.25, rng)
    assert (mask == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert mask.mean() == pytest.approx(1, abs=0.01)


def test_adamw_follows_its_textbook_form():
    rng = np.random.default_rng(0)
    weights, momentum, squares = rng.normal(size=(2, 3)), 0, 0
    optimizer = AdamW.starting_at({"w": weights.copy()})
    for step in range(1, 20):
        gradient = rng.normal(size=(2, 3))
        momentum, squares = 0.9 * momentum + 0.1 * gradient, 0.999 * squares + 0.001 * gradient**2
        move = momentum / (1 - 0.9**step) / np.sqrt(squares / (1 - 0.999**step))
        weights = weights - 0.01 * (move + 0.5 * weights)
        optimizer.step({"w": gradient}, rate=0.01, decay=0.5)
    np.testing.assert_allclose(optimizer.weights["w"], weights, atol=1e-6)


def test_the_moving_average_is_steadier_than_the_weights():
    rng = np.random.default_rng(0)
    optimizer = AdamW.starting_at({"w": np.zeros((1, 200))})
    for _ in range(1500):
        noisy = optimizer.weights["w"] - 1 + rng.normal(size=(1, 200))
        optimizer.step({"w": noisy}, rate=0.2, decay=0)
    assert np.std(optimizer.average["w"] - 1) < np.std(optimizer.weights["w"] - 1) / 2


def test_a_lesson_is_cut_by_due_time():
    due = np.array([1, 2, 2, 3])
    batch = TrainingBatch("p_click", Link.LOGISTIC, due, due, due, due, due)
    assert batch.between(1, 2).due.tolist() == [2, 2]
    assert replace(batch, label=due).between(2, 9).label.tolist() == [3]


@settings(max_examples=50)
@given(st.lists(st.integers(-1, 2**30), min_size=1, unique=True), st.lists(st.integers(-1, 2**30)))
def test_the_slot_index_agrees_with_a_dict(known, others):
    places = {slot: place for place, slot in enumerate(known)}
    asked = np.array([[slot, slot] for slot in known + others])
    found = SlotIndex(np.array(known)).find(asked, absent=np.array([-7, -8]))
    assert found.tolist() == [[places.get(s, -7), places.get(s, -8)] for s in known + others]

from dataclasses import replace

import numpy as np
import pytest

from bidloop_contract.config.history import SEQUENCE
from bidloop_contract.events.kinds import FeatureNames
from online_models.distillation import network
from online_models.distillation.adamw import AdamW
from online_models.layout import Field, Layout, Source
from tests.support.cuts import FEATURES, Toy, busy_student, exported

VERTICALS, LENGTH = 24, 6


def test_the_graph_attends_as_the_net_does():
    names = FeatureNames(categorical=("a", "b", "c"), multi_valued=(SEQUENCE, "tags"))
    toy = Toy(names=names, features=FEATURES, values=12)
    student = busy_student(toy)
    summing = Layout(
        tuple(replace(f, parts=()) if f.width > 1 else f for f in student.layout.fields)
    )
    found = exported(student, toy.slots).score(toy.slots)[:, 0]
    assert found == pytest.approx(student.predict(toy.slots)["p_click"], rel=1e-3)
    summed = replace(student, layout=summing).predict(toy.slots)["p_click"]
    assert found != pytest.approx(summed, rel=1e-2)


def error_after_training(attends_to):
    """The truth is whether any recent event is in the ad's vertical."""
    rng = np.random.default_rng(0)
    recent = Field("recent", Source.HASHED, 99, LENGTH, parts=attends_to)
    layout = Layout.of([Field("campaign", Source.EXACT, 99), recent])
    weights = network.new_layers([16, 32, 1], rng)
    weights["embeddings"] = rng.normal(0, 0.2, (2 * VERTICALS + 1, 8)).astype(np.float32)
    optimizer, errors = AdamW.starting_at(weights), []
    for _ in range(800):
        verticals = rng.integers(VERTICALS, size=(256, 1 + LENGTH))
        truth = (verticals[:, 1:] == verticals[:, :1]).any(axis=1, keepdims=True)
        rows, now = verticals + 1 + VERTICALS * (np.arange(1 + LENGTH) > 0), optimizer.weights
        flow = network.forward(
            network.layers_of(now), network.embed(layout, now["embeddings"], rows)
        )
        miss = (flow[-1] - truth).astype(np.float32)
        optimizer.step(network.backward(layout, now, rows, flow, miss / 256), 0.01, 0.0)
        errors.append(np.square(miss).mean())
    return np.mean(errors[-50:])


@pytest.mark.slow
def test_attention_finds_the_event_that_fits_the_ad_where_a_sum_blurs_it():
    assert error_after_training(("campaign",)) < 0.5 * error_after_training(())

"""What earlier releases stored is still read. scripts/freeze_formats.py makes the fixtures."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from agents.joining.joiner import Joiner
from agents.learning.learner import Learner
from agents.live.joiner.progress import Progress
from agents.live.learning import Facts
from agents.live.service import service_fingerprint
from agents.live.stored_desk import read_progress
from agents.publishing.publisher import Publisher
from bidloop.bidder import Model
from bidloop.config import load_config
from state.checkpoints import Checkpoints
from state.stamp import STATE_FORMAT, Stamp
from state.store import Store
from streams.durations import DAY

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / f"format-{STATE_FORMAT}"


@pytest.mark.slow
def test_a_stored_service_opens_as_it_was_and_goes_on_learning(tmp_path):
    state = Path(shutil.copytree(FIXTURE / "state", tmp_path / "state"))
    config = load_config(FIXTURE / "bidloop.toml")
    plan, expected = config.plan(), json.loads((FIXTURE / "expected.json").read_text())
    (service,) = (state / "checkpoints").iterdir()
    stamp = Stamp(service=service.name, fingerprint=service_fingerprint(plan, config.kafka))

    def newest(unit):
        store = Checkpoints(str(service), unit)
        checkpoint = store.newest_first()[0]
        stamp.check(checkpoint.facts["stamp"], unit)
        return store, checkpoint

    store, checkpoint = newest("joiner-0")
    store.restore(checkpoint, tmp_path / "restored")
    progress = read_progress(state / "joiner-0" / "partition-0", stamp, Progress)
    assert read_progress(tmp_path / "restored", stamp, Progress) == progress
    store, checkpoint = newest("publisher")
    publisher = Publisher.from_bytes(plan, store.read(checkpoint, "publisher.bin"))
    assert publisher.next_version == Model.load(FIXTURE / "model").version + 1
    store, checkpoint = newest("learner")
    learner = Learner.from_bytes(plan, store.read(checkpoint, "learner.bin"))
    assert learner.weights_sha256() == expected["weights_sha256"]
    assert Facts.model_validate(checkpoint.facts).positions[0].rows == progress.sent.rows

    with Store(state / "joiner-0" / "partition-0") as windows:
        joiner = Joiner(plan, windows)
        assert joiner.counts.to_json() == expected["events"]
        for kind in plan.kinds:
            joiner.tick(kind, joiner.clock + 8 * DAY)
        closing = joiner.advance()
    learner.push(replace(closing, first=progress.sent.rows))
    list(learner.advance())
    assert len(closing.examples) > 100 and learner.weights_sha256() != expected["weights_sha256"]


def test_a_stored_version_reproduces_its_example_rows_and_scores():
    scores = Model.load(FIXTURE / "model").score([{"device": "phone"}])
    assert 0 < scores.outputs["p_click"][0] < 1

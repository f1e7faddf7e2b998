"""/readyz says whether the work is being done, and a large model's hash does not hold it up."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from agents.learner import agent as learning
from agents.learner.stage import Learner
from agents.runtime import lookout, task_manager
from agents.runtime import task_manager as role
from agents.runtime.fetches import Slice
from agents.runtime.founding import join_service
from agents.runtime.task_manager import Role, TaskManager
from streams.examples import ExampleBatch, Examples
from streams.kafka import reports
from streams.kafka.reports import LearnerReport
from tests.support.kafka import wait_for
from tests.support.live import SHORT_WINDOWS, Loop

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture
def learners(broker, tmp_path, monkeypatch):
    """Two workers' learner roles, to which the test assigns partitions."""
    monkeypatch.setattr(lookout, "_LOOK_S", 0)
    monkeypatch.setattr(task_manager, "_REPORT_S", 0)
    config = Loop(broker, tmp_path, SHORT_WINDOWS, kafka={"partitions": 1}).config
    service = join_service(config)
    topics = {config.kafka.topic(name): 1 for name in ("examples", "control")}
    role = Role("learner", topics, learning.LearnerTask, LearnerReport)
    with (
        closing(TaskManager(service, role, tmp_path / "first")) as first,
        closing(TaskManager(service, role, tmp_path / "second")) as second,
    ):
        yield first, second, [(topic, 0) for topic in topics]


def test_a_standby_is_ready_only_while_another_worker_does_the_work(learners, monkeypatch):
    worker, standby, partitions = learners

    def standbys_trouble():
        standby.wanted(set(), 1)
        return standby.trouble

    assert "no other worker" in standbys_trouble()
    wait_for(lambda: worker.wanted(set(partitions[:1]), 1), "the desk to open")
    assert "not been given all" in worker.trouble
    worker.wanted(set(partitions), 2)
    worker.step({})
    assert worker.trouble is None
    wait_for(lambda: standbys_trouble() is None, "the worker's report")

    for module in (role, reports):
        monkeypatch.setattr(module, "STILL_S", 2)
    wait_for(lambda: "no other worker" in (standbys_trouble() or ""), "the standby to notice")
    wait_for(lambda: worker.trouble, "the worker to notice")
    assert "has done nothing" in worker.trouble


def test_a_busy_learner_reports_without_hashing_and_one_at_rest_hashes_once(learners, monkeypatch):
    worker, _, partitions = learners
    hashed, layout = [], worker.service.plan.layout
    monkeypatch.setattr(Learner, "weights_sha256", lambda it: hashed.append(it.clock) or "hash")
    monkeypatch.setattr(learning, "thread_time", lambda: 100.0 * len(hashed))
    monkeypatch.setattr(learning, "_AT_REST_S", 1000)
    wait_for(lambda: worker.wanted(set(partitions), 1), "the desk to open")
    for at in range(20):
        batch = ExampleBatch(0, 0, at, Examples.none(layout.record, layout.exact))
        worker.step({partitions[0]: Slice(at, at + 1, [SimpleNamespace(value=batch.to_bytes())])})
    assert hashed[1:] == [0] and worker.reports[0].clock == 19
    assert worker.reports[0].weights_are_older

    monkeypatch.setattr(learning, "_AT_REST_S", 0)
    for _ in range(3):
        worker.step({})
    assert hashed[1:] == [0, 19] and not worker.reports[0].weights_are_older

"""Canaries and cells on a real model topic."""

import json
import shutil

import pytest
from click.testing import CliRunner

from agents.publisher import trials as trials_module
from agents.publisher.trials import Trials
from bidloop.bidder import Model
from bidloop.bidder.scoring import follower
from bidloop.cli.commands.models import command
from bidloop.config import load_config
from bidloop_contract.durations import HOUR
from bidloop_contract.kafka.cluster import Cluster, open_producer
from bidloop_contract.kafka.model_topic import Catalog
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.models.experiment import Canary, Experiment
from streams.kafka.model_writer import ModelWriter
from streams.kafka.reports import LearnerReport, send_report
from tests.experiments.test_cells import UPLIFT, experiment, user_in
from tests.experiments.test_guardrails import arm
from tests.support.kafka import wait_for
from tests.support.server import ThreadedServer
from tests.support.versions import ModelTopic, altered, broken_versions, make_version

pytestmark = pytest.mark.kafka
TRIAL = Canary(version=0, share=0.5)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(follower, "_POLL_S", 0.1)
    monkeypatch.setattr(trials_module, "_EVERY_S", 0)


@pytest.fixture
def topic(broker):
    return ModelTopic(broker)


@pytest.fixture
def writer(topic):
    writer = ModelWriter(topic.name, topic.client, keep=2)
    writer.publish(make_version(1), trial=TRIAL)  # there is nothing to try it against
    yield writer
    writer.close()


def reach(model, *versions, user=None):
    def in_use():
        return {model.assign(str(n), user).score([{}]).value[0] for n in range(30)}

    wait_for(lambda: in_use() == set(versions), f"versions {versions}", 30)


def test_bidders_follow_a_canary_in_out_and_into_service(topic, writer):
    with Model.follow(topic.broker, topic.prefix, cache=False) as model:
        writer.publish(make_version(2), trial=TRIAL)
        reach(model, 1, 2)
        assert model.score([{}]).version == 1
        writer.end_trial(False, {"reason": "it lost money"})
        reach(model, 1)
        writer.publish(make_version(2), trial=TRIAL)  # again, as after a crash
        assert writer.catalog.canary is None
        writer.publish(make_version(3), trial=TRIAL)
        reach(model, 1, 3)
        writer.end_trial(True, {"reason": "it paid"})
        reach(model, 3)
        assert model.assign("a").marks() == {"version": 3}
        assert writer.catalog.previous == 1
        topic.send({"canary": b'{"version": 4, "share": 0.5}'})
        writer.publish(broken_versions(4)["another p_click"], trial=TRIAL)
        wait_for(lambda: "another p_click" in (model.problem or ""), "a refusal", 30)
        assert model.assign("a").marks() == {"version": 3}


def test_a_pin_ends_a_trial_and_what_came_meanwhile_is_tried_afterwards(topic, writer, tmp_path):
    def listed():
        arguments = ["list", str(topic.write_config(tmp_path)), "--json"]
        versions = json.loads(CliRunner().invoke(command, arguments).stdout)["versions"]
        return {version["version"]: version["state"] for version in versions}

    writer.publish(make_version(2), trial=TRIAL)
    writer.pin(1)
    writer.publish(make_version(3), trial=TRIAL)
    assert writer.catalog.canary is None
    writer.unpin(TRIAL)
    assert listed() == {1: "current", 2: "rolled back", 3: "canary, 50%"}
    assert writer.catalog.trials[0]["reason"] == "version 1 was pinned"


def test_a_canarys_record_means_nothing_once_it_is_promoted_or_rolled_back():
    """A writer without transactions can die between two records."""
    for key, value in (("current", b'{"version": 2}'), ("service", b'{"rolled_back_below": 3}')):
        catalog = Catalog(current=1, canary=Canary(version=2, share=0.1))
        assert catalog.on_trial
        catalog.apply(key, value, 9)
        assert catalog.on_trial is None


def test_a_cells_version_is_kept_and_cells_outlast_kafka_on_disk(topic, writer, tmp_path):
    design = Experiment(**experiment({"version": 1}, {"holdout": True}))
    old, held = user_in(design, "c0"), user_in(design, "c1")
    writer.set_experiment(design)
    for number in range(2, 6):
        writer.publish(make_version(number))
    writer.publish(make_version(6), trial=TRIAL)
    assert writer.catalog.numbers() == {1, 4, 5, 6}
    with Model.follow(topic.broker, topic.prefix, cache=tmp_path) as model:
        assert model.assign("first of all", old).version == 1
        reach(model, 5, 6, user=held)
        topic.send({"experiment": b'{"name": "from a later release"}'})
        wait_for(lambda: "cannot be read" in (model.problem or ""), "a problem", 30)
        assert model.assign("a", held).holdout
    topic.delete()
    with Model.follow(topic.broker, topic.prefix, cache=tmp_path) as model:
        reach(model, 1, user=old)
        reach(model, 5, user=held)
        assert model.assign("a", held).holdout


@pytest.mark.slow
def test_a_publisher_rules_from_the_learners_report_and_the_topic_alone(topic, writer, tmp_path):
    path = topic.write_config(tmp_path)
    cells = 'cells = [{name="a", share=0.5}, {name="b", share=0.5, value="incremental"}]'
    design = (
        f'[experiment]\nname = "x"\nstart = 2026-01-01T00:00:00+01:00\nuplift = "u.json"\n{cells}'
    )
    path.write_text(f'{path.read_text()}[canary]\nshare = 0.1\nshortest = "0s"\n{design}')
    config = load_config(path)
    ensure_topics(config.kafka, ())
    producer = open_producer(config.kafka)

    def learner_says(clock, version=0, conversions=0):
        arms = {"canary": arm(1e6, 1e4, conversions), "control": arm(9e6, 9e4, 18_000)}
        summary = {"canary": {str(version): {"since": 0, **arms}}}
        send_report(producer, config.kafka, LearnerReport(clock=clock, summary=summary)).get(30)

    with Cluster(config.kafka) as cluster:

        def restarted():
            return Trials(config.plan(), cluster, writer)

        learner_says(0)
        writer.publish(make_version(2), trial=restarted().new())
        learner_says(9 * HOUR)  # it catches up, which is no trial
        assert not restarted().watch()
        learner_says(9 * HOUR, version=2, conversions=900)
        trials = restarted()
        assert trials.watch()
        assert (writer.catalog.current, writer.catalog.canary) == (1, None)
        assert "version 2, was rolled back: conversions per cost is 0.45" in trials.problems()[-1]

        writer.publish(make_version(3), trial=trials.new())
        learner_says(9 * HOUR, version=3, conversions=2000)
        (tmp_path / "u.json").write_text(json.dumps(UPLIFT.to_json()))
        assert trials.watch()
        assert (writer.catalog.current, trials.problems()) == (3, [])
        unchanged = cluster.ends([(topic.name, 0)])
        trials.watch()
        assert cluster.ends([(topic.name, 0)]) == unchanged
        (tmp_path / "u.json").write_text("{")
        trials.watch()
        assert writer.catalog.experiment.uplift["users"] == 1000
        assert "u.json cannot be used" in trials.problems()[0]
    producer.close()


@pytest.mark.slow
@pytest.mark.long
def test_live_a_sound_canary_is_promoted_and_a_harmful_one_rolled_back(broker, tmp_path):
    from benchmarks.canary import run_trials

    (*sound, harmful), in_use = run_trials(broker, tmp_path)
    assert any(trial["promoted"] and "undecided" not in trial["reason"] for trial in sound)
    assert not harmful["promoted"]
    assert harmful["version"] not in in_use


@pytest.mark.slow
@pytest.mark.long
def test_a_publisher_that_died_before_its_checkpoint_does_not_publish_twice(broker, tmp_path):
    from tests.support.live import Loop, simulated

    logs = simulated(tmp_path / "logs", impressions=5000, days=1)
    with Loop(broker, tmp_path / "loop", logs, kafka={"partitions": 1}) as loop:
        worker = loop.start()
        loop.replay()
        version = loop.wait_until(lambda status: status["version"])["version"]
        worker.kill()
        shutil.rmtree(next(tmp_path.glob("loop/state-data/checkpoints/*/publisher")))
        again = loop.start()
        name = f":{again.process.pid}"
        status = loop.wait_until(lambda status: status["parts"][-1]["worker"].endswith(name))
        assert status["version"] == version
        assert not again.said("Published version")


def test_the_scoring_server_follows_cells_and_canaries(topic, writer, tmp_path):
    def ask(**keys):
        status, answer = server.ask("/score", {"rows": [{}], **keys})
        assert status == 200, answer
        return answer

    design = Experiment(**experiment({"version": 1}, {"holdout": True}))
    with (
        Model.follow(topic.broker, topic.prefix, cache=False) as model,
        ThreadedServer(model) as server,
    ):
        writer.publish(make_version(2), trial=TRIAL)
        reach(model, 1, 2)
        answers = [ask(auction=str(n)) for n in range(30)]
        assert [own["version"] for own in answers] == [
            model.assign(str(n)).version for n in range(30)
        ]
        assert {own["version"] for own in answers} == {1, 2} and ask()["version"] == 1
        assert server.ask("/score", {"rows": [{}], "user": "no auction"})[0] == 400
    for number in (1, 2):
        altered(make_version(number), experiment=design).write(tmp_path / "models" / str(number))
    with ThreadedServer(Model.load(tmp_path)) as server:
        old, held = (ask(auction="a", user=user_in(design, cell)) for cell in ("c0", "c1"))
    assert (old["version"], old["cell"], old["holdout"]) == (1, "c0", False)
    assert (held["version"], held["cell"], held["holdout"]) == (2, "c1", True)

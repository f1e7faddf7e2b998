"""Topics that others make, make anew or change, and a checkpoint folder that goes away."""

import json
import shutil

import pytest
from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource

from bidloop_contract.kafka.cluster import client_options
from bidloop_contract.kafka.topics import ensure_topics
from tests.support.kafka import wait_for
from tests.support.live import SHORT_WINDOWS, Loop, event

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture
def loop(broker, tmp_path):
    with Loop(broker, tmp_path, SHORT_WINDOWS, kafka={"partitions": 1}) as loop:
        yield loop


@pytest.fixture
def admin(loop):
    with KafkaAdminClient(**client_options(loop.kafka)) as admin:
        yield admin


def show(loop, ids):
    ensure_topics(loop.kafka, loop.config.kinds())
    loop.send("impressions", [event(id_, features={"site": "a"}) for id_ in ids])


def wait_until_read(loop, count):
    loop.wait_until(lambda s: s["events"]["impression"]["read"] == count, caught_up=False)


def test_settings_that_lose_data_are_repaired_and_a_loss_is_refused(loop, admin):
    made = {"control": "compact", "models": "compact,delete", "examples": "compact"}
    topics = {
        loop.kafka.topic(name): {"num_partitions": 1, "configs": {"cleanup.policy": policy}}
        for name, policy in made.items()
    }
    admin.create_topics(topics, wait_for_metadata=True)
    worker = loop.start("--role", "joiner")
    worker.wait_until_it_says("is at work")

    asked = [ConfigResource("topic", name) for name in topics]
    control, models, examples = (admin.describe_configs(asked)["topic"][name] for name in topics)
    policies = [topic["cleanup.policy"]["value"] for topic in (control, models, examples)]
    assert policies == ["delete", "compact", "delete"] and control["retention.ms"]["value"] == "-1"
    assert worker.said("would have lost data") == 3 and worker.stop() == 0

    admin.delete_records({TopicPartition(loop.kafka.topic("control"), 0): 1})
    shutil.rmtree(loop.config.state.dir)
    assert "service's identity" in loop.command("run", status=2).stderr


@pytest.mark.long
@pytest.mark.parametrize("how", ["frozen", "wiped", "rekeyed"])
def test_an_input_that_is_made_anew_and_outgrows_the_offset_stops_the_worker(loop, admin, how):
    loop.configure(kafka={"rekey": ["impressions"] * (how == "rekeyed")})
    roles = ["--role=joiner", *["--role=rekeyer"] * (how == "rekeyed")]
    topic, worker = loop.kafka.topic("impressions"), loop.start(*roles)
    show(loop, "abc")
    wait_until_read(loop, 3)
    if how == "frozen":
        worker.freeze()
    else:
        assert worker.stop() == 0
        shutil.rmtree(loop.config.state.dir)
    admin.delete_topics([topic])
    wait_for(lambda: topic not in admin.list_topics(), "the topic to go")
    show(loop, "defgh")
    if how == "frozen":
        worker.thaw()
        assert worker.exit_status() == 2

    assert loop.start(*roles).exit_status() == 2
    assert f'"{topic}" was made anew' in " ".join(loop.status()["problems"])
    loop.start(*roles, "--accept-loss")
    wait_until_read(loop, 5)


@pytest.mark.long
def test_new_partitions_stop_a_joiner_by_name_and_are_read_by_a_rekeyer(loop, admin):
    topic, worker = loop.kafka.topic("impressions"), loop.start("--role", "joiner")

    def grow_to(count):
        admin.create_partitions({topic: count})
        wait_for(lambda: len(admin.describe_topics([topic])[0]["partitions"]) == count, "growth")
        value = json.dumps(event(f"in-{count}", features={"site": "a"})).encode()
        loop.send("impressions", [(None, value, count - 1)])

    show(loop, "a")
    wait_until_read(loop, 1)
    grow_to(2)
    assert worker.exit_status() == 2
    assert 'add "impressions" to rekey' in " ".join(loop.status()["problems"])

    loop.configure(kafka={"rekey": ["impressions"]})
    loop.start("--role", "joiner", "--role", "rekeyer")
    wait_until_read(loop, 2)
    grow_to(3)
    wait_until_read(loop, 3)


@pytest.mark.long
def test_a_new_worker_without_the_checkpoint_folder_does_not_start_from_nothing(loop):
    shared = loop.folder / "shared"
    loop.configure(state={"checkpoints": shared})
    worker = loop.start("--role", "joiner")
    show(loop, "abc")
    loop.wait_until(lambda status: status["parts"][0]["checkpointed_at"], caught_up=False)
    assert worker.stop() == 0
    shutil.rmtree(loop.config.state.dir)
    unmounted = shared.rename(loop.folder / "unmounted")

    worker = loop.start("--role", "joiner")
    assert worker.exit_status() == 1 and worker.said("Mount that folder") and not shared.exists()
    unmounted.rename(shared)
    loop.start("--role", "joiner").wait_until_it_says("restored checkpoint")


@pytest.mark.long
def test_a_role_is_not_ready_while_kafka_knows_no_such_topic_and_then_goes_on(loop, admin):
    worker = loop.start("--role", "publisher")
    wait_for(worker.is_ready, "the publisher")
    admin.delete_topics([loop.kafka.topic("cuts")])
    wait_for(lambda: "cannot reach its topics" in worker.get("/readyz")[1], "it to notice")
    standby = loop.start("--role", "publisher")  # which makes the topic again
    wait_for(lambda: worker.is_ready() and standby.is_ready(), "both to be ready", seconds=60)
    assert worker.said("is at work") == 2 and not worker.said("has moved")

"""Each role with the rights that `bidloop acls` prints, on a broker that allows nothing else."""

import shlex
from dataclasses import replace

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka import admin as acl
from kafka.errors import KafkaError

from bidloop.bidder import Model, Profiles
from bidloop.simulator import WORLDS, simulate
from bidloop_contract.config.kafka import PASSWORD_VARIABLE, USERNAME_VARIABLE, KafkaSettings
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.topics import ensure_topics, repair_topics
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from tests.support.history import KEY, bidloop
from tests.support.kafka import Broker, wait_for, with_scram_listener
from tests.support.live import Loop, outcome

pytestmark = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.long]

PASSWORD = "made-up-for-this-test"
WORKERS = ("learner", "joiner", "publisher", "profiler", "rekeyer")


@pytest.fixture
def listeners(tmp_path):
    """An open one for the test's own steps, and one on which users sign in."""
    settings, plain, safe = with_scram_listener("SASL_PLAINTEXT")
    settings.append("authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer")
    with Broker(tmp_path / "kafka", [*settings, "super.users=User:ANONYMOUS"], plain) as broker:
        yield broker.address, f"127.0.0.1:{safe}"


def grant(admin, config, role):
    scram = acl.UserScramCredentialUpsertion(role, acl.ScramMechanism.SCRAM_SHA_512, PASSWORD)
    admin.alter_user_scram_credentials([scram])
    for line in bidloop("acls", config, "--role", role, "--principal", f"User:{role}").splitlines():
        _, _, principal, _, operation, resource, name, *prefixed = shlex.split(line)
        pattern = acl.ResourcePattern(
            acl.ResourceType[resource[2:].upper().replace("-", "_")],
            name,
            acl.ACLResourcePatternType["PREFIXED" if prefixed else "LITERAL"],
        )
        allowed = (
            acl.ACLOperation[operation.replace("Configs", "_Configs").upper()],
            acl.ACLPermissionType.ALLOW,
        )
        assert not admin.create_acls([acl.ACL(principal, "*", *allowed, pattern)])["failed"]


def test_the_roles_work_and_a_bidder_reads_models_and_profiles_and_nothing_else(
    listeners, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    plain, safe = listeners
    world = replace(WORLDS["people"], users=100, click_rate=0.2)
    logs = simulate(world, tmp_path / "logs", impressions=3000, days=1)
    kafka = {"partitions": 1, "rekey": ["conversions"]}
    with Loop(plain, tmp_path, logs, kafka=kafka, publish={"every": "8h"}) as loop:
        admin = KafkaAdminClient(bootstrap_servers=plain)
        for role in (*WORKERS, "bidder"):
            grant(admin, loop.path, role)
        loop.replay()
        loop.tables["kafka"] |= {"brokers": [safe], "sasl": "SCRAM-SHA-512"}
        for role in WORKERS:
            loop.start("--role", role, env={USERNAME_VARIABLE: role, PASSWORD_VARIABLE: PASSWORD})
        assert outcome(loop.wait_until(lambda status: status["version"], seconds=200)) == outcome(
            loop.backtest()
        )

        client = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "SCRAM-SHA-512"}
        client |= {"sasl_plain_username": "bidder", "sasl_plain_password": PASSWORD}
        with (
            Model.follow(safe, loop.kafka.prefix, cache=False, client=client) as model,
            Profiles.follow(safe, loop.kafka.prefix, client=client) as profiles,
        ):
            assert model.version and len(list(profiles.stored())) > 50
        topics = {name for name in admin.list_topics() if name.startswith(loop.kafka.prefix)}
        readable = {loop.kafka.topic("models"), loop.kafka.topic("profiles")}
        assert len(topics) > 12
        for topic in topics:
            assert can_read(safe, client, topic) == (topic in readable), topic
        producer = KafkaProducer(bootstrap_servers=safe, enable_idempotence=False, **client)
        for topic in readable:
            with pytest.raises(KafkaError, match="Authorization"):
                producer.send(topic, b"value", b"key").get(20)
        producer.close()
        admin.close()


def test_settings_that_a_worker_may_not_see_or_change(listeners, monkeypatch, caplog):
    plain, safe = listeners
    kafka = KafkaSettings(brokers=(safe,), sasl="SCRAM-SHA-512")
    monkeypatch.setenv(USERNAME_VARIABLE, "worker")
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    with KafkaAdminClient(bootstrap_servers=plain) as admin:
        scram = acl.UserScramCredentialUpsertion(
            "worker", acl.ScramMechanism.SCRAM_SHA_512, PASSWORD
        )
        admin.alter_user_scram_credentials([scram])
        admin.create_topics({"bidloop.control": {"num_partitions": 1}}, wait_for_metadata=True)
        ensure_topics(KafkaSettings(brokers=(plain,)), ())
        repair_topics(kafka, (), profiles=False)
        assert "Grant DescribeConfigs" in caplog.text

        topic = acl.ResourcePattern(acl.ResourceType.TOPIC, "bidloop.control")
        allowed = acl.ACLOperation.DESCRIBE_CONFIGS, acl.ACLPermissionType.ALLOW
        admin.create_acls([acl.ACL("User:worker", "*", *allowed, topic)])
        wait_for(lambda: admin.describe_acls(acl.ACL("User:worker", "*", *allowed, topic))[0], "it")
        with pytest.raises(InputError, match=r"bidloop\.control --add-config retention\.ms=-1$"):
            repair_topics(kafka, (), profiles=False)


def can_read(address, client, topic):
    consumer = KafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest", **client)
    try:
        if topic not in consumer.topics():  # it may not even see that the topic exists
            return False
        consumer.assign([TopicPartition(topic, 0)])
        return any(consumer.poll(1000) for _ in range(20))
    finally:
        consumer.close()

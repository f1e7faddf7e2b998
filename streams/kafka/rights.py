"""The least that each role must be allowed on a cluster with ACLs."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.events.kinds import Kind


class Right(NamedTuple):
    """Read and Write each imply Describe."""

    operation: Literal["Read", "Write", "Describe", "DescribeConfigs"]
    resource: Literal["topic", "group", "transactional-id"]
    name: str
    prefixed: bool = False


def rights_of(role: str, kafka: KafkaSettings, kinds: Iterable[Kind]) -> list[Right]:
    """The topics must exist. Whoever creates them needs Create and Describe on them."""
    kinds = list(kinds)
    inputs = [kafka.input_topic(kind) for kind in kinds]
    keyed = [kafka.keyed_topic(kind) for kind in kinds]
    rekeyed = [kind for kind in kinds if f"{kind}s" in kafka.rekey]
    read, write = ([kafka.topic(name) for name in names.split()] for names in _OWN_TOPICS[role])
    if role == "joiner":
        read += keyed
    elif role == "producer":
        write += inputs
    elif role == "rekeyer":
        read += [kafka.input_topic(kind) for kind in rekeyed]
        write += [kafka.keyed_topic(kind) for kind in rekeyed]
    elif role == "profiler" and Kind.CONVERSION in rekeyed:
        write.append(kafka.keyed_topic(Kind.CONVERSION))
    rights = [Right("Read", "topic", topic) for topic in read]
    rights += [Right("Write", "topic", topic) for topic in write]
    if role != "bidder":  # at its start it checks that all topics exist and fit together
        rights.append(Right("Describe", "topic", kafka.topic(""), prefixed=True))
        rights += [
            Right("Describe", "topic", t) for t in inputs if not t.startswith(kafka.topic(""))
        ]
    if role not in ("bidder", "producer"):
        rights.append(Right("DescribeConfigs", "topic", kafka.topic(""), prefixed=True))
        rights.append(Right("Read", "group", kafka.topic(role)))
        rights.append(Right("Write", "transactional-id", kafka.topic(role), prefixed=True))
    return rights


_OWN_TOPICS = {
    "bidder": ("models profiles shading", ""),
    "producer": ("", "auctions"),
    "joiner": ("control journal status", "examples journal rejected activity status"),
    "learner": ("control examples cuts status", "control cuts predictions status"),
    "recorder": ("control predictions models status.recorders", "status.recorders"),
    "publisher": ("control cuts models status", "models status"),
    "profiler": ("control activity profiles status.profilers", "profiles status.profilers"),
    "shader": ("control auctions shading status.shader", "shading status.shader"),
    "rekeyer": ("control status", "activity status"),
}
ROLES = tuple(_OWN_TOPICS)

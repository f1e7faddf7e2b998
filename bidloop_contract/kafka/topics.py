"""The topics of a service: what each needs, creating those that are missing, checking the rest."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import (
    InvalidConfigurationError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    for_code,
)

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import TIMEOUT_MS, client_options
from bidloop_contract.limits import MAX_RECORD_BYTES

SINGLE_ROLES = 4
"""On the status topic, so many partitions come before those of the joiners."""

_LOG = {"cleanup.policy": "delete"}
_FOR_EVER = _LOG | {"retention.ms": "-1", "retention.bytes": "-1"}
_COMPACTED = {"cleanup.policy": "compact"}
_SMALL_SEGMENTS = {"segment.bytes": str(64 << 20), "min.cleanable.dirty.ratio": "0.1"}
_TUNING = set(_SMALL_SEGMENTS)
"""Managed services keep these to themselves, and nothing is lost without them."""
_ANY_RECORD = {"max.message.bytes": str(2 * MAX_RECORD_BYTES)}
_DAY_MS = 86_400_000
# These two bound how long a forgotten user's records stay on the brokers.
_THREE_DAYS = {"retention.ms": str(3 * _DAY_MS), "segment.ms": str(_DAY_MS)}
_COMPACTED_DAILY = {"max.compaction.lag.ms": str(_DAY_MS)}
_NEWEST_GIGABYTE = {"retention.bytes": str(1 << 30), "segment.bytes": str(256 << 20)}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Needs:
    partitions: int
    vital: dict[str, str]
    """With other values the brokers would delete what the service needs."""
    usual: dict[str, str] = field(default_factory=dict)
    """What a new topic gets besides."""
    table: str | None = None
    """For an input topic, its table in the config."""


def ensure_topics(kafka: KafkaSettings, kinds: Iterable[Kind], **optional: bool) -> None:
    """Create what is missing. Refuses a topic whose number of partitions does not fit.

    `optional` says whether the service has `profiles` and `outcomes`.
    """
    kinds = list(kinds)
    needs = _needs(kafka, kinds, **optional)
    admin = KafkaAdminClient(**client_options(kafka))
    try:
        described = admin.describe_topics(list(set(needs) & set(admin.list_topics())) or None)
        counts = {t["name"]: len(t["partitions"]) for t in described if t["name"] in needs}
        rekeyed = {kafka.input_topic(kind) for kind in kinds if f"{kind}s" in kafka.rekey}
        for name in sorted(counts.keys() - rekeyed):
            _check_partitions(name, counts[name], needs[name])
        missing = {
            name: {
                "num_partitions": need.partitions,
                "replication_factor": kafka.replication or -1,
                "configs": _LOG | need.vital | need.usual,
            }
            for name, need in needs.items()
            if name not in counts
        }
        if missing:
            _create(admin, missing)
            admin.wait_for_topics(list(missing), TIMEOUT_MS)
    finally:
        admin.close()


def repair_topics(kafka: KafkaSettings, kinds: Iterable[Kind], **optional: bool) -> None:
    """Correct the settings with which a topic of the service would lose data, or refuse them."""
    needs = _needs(kafka, list(kinds), **optional)
    vital = {name: need.vital for name, need in needs.items() if need.vital}
    with KafkaAdminClient(**client_options(kafka)) as admin:
        asked = [ConfigResource("topic", name, configs) for name, configs in vital.items()]
        found = admin.describe_configs(asked, config_filter="all")["topic"]
        if hidden := sorted(name for name in vital if not found.get(name)):
            _log.warning(
                "The settings of %s cannot be checked, and wrong ones lose data. Grant "
                "DescribeConfigs, as `bidloop acls` prints it.",
                ", ".join(hidden),
            )
        for name, has in found.items():
            if wrong := {k: v for k, v in vital[name].items() if k in has and has[k]["value"] != v}:
                change = ConfigResource("topic", name, wrong)
                answer = admin.alter_configs([change], raise_on_unknown=False)["topic"][name]
                settings = ",".join(f"{key}={value}" for key, value in wrong.items())
                if answer != "OK":
                    raise InputError(
                        f'The topic "{name}" would lose data, and Kafka does not let this user '
                        f"change that ({answer}). Run: kafka-configs.sh --bootstrap-server "
                        f"{kafka.brokers[0]} --alter --topic {name} --add-config {settings}"
                    )
                _log.warning('The topic "%s" would have lost data, and now has %s', name, settings)


def _needs(
    kafka: KafkaSettings, kinds: list[Kind], profiles: bool = False, outcomes: bool = False
) -> dict[str, _Needs]:
    needs = {
        kafka.topic("examples"): _Needs(kafka.partitions, _LOG),
        kafka.topic("journal"): _Needs(kafka.partitions, _LOG),
        kafka.topic("rejected"): _Needs(1, {}),
        kafka.topic("cuts"): _Needs(1, _LOG, _NEWEST_GIGABYTE),
        kafka.topic("models"): _Needs(1, _COMPACTED, _SMALL_SEGMENTS),
        kafka.topic("control"): _Needs(1, _FOR_EVER),
        kafka.topic("status"): _Needs(SINGLE_ROLES + kafka.partitions, _COMPACTED, _SMALL_SEGMENTS),
    }
    if kafka.shading:
        needs[kafka.topic("auctions")] = _Needs(1, _LOG, _NEWEST_GIGABYTE)
        needs[kafka.topic("shading")] = _Needs(1, _COMPACTED, _SMALL_SEGMENTS)
        needs[kafka.topic("status.shader")] = _Needs(1, _COMPACTED, _SMALL_SEGMENTS)
    if outcomes:
        needs[kafka.topic("predictions")] = _Needs(
            kafka.partitions, _LOG, _ANY_RECORD | _THREE_DAYS
        )
        needs[kafka.topic("status.recorders")] = _Needs(
            kafka.partitions, _COMPACTED, _SMALL_SEGMENTS
        )
    needs |= _needs_of_profiles(kafka) if profiles else {}
    for kind in kinds:
        needs[kafka.keyed_topic(kind)] = _Needs(kafka.partitions, _LOG, _ANY_RECORD)
        needs[kafka.input_topic(kind)] = _Needs(kafka.partitions, {}, _ANY_RECORD, f"{kind}s")
    return needs


def _needs_of_profiles(kafka: KafkaSettings) -> dict[str, _Needs]:
    return {
        kafka.topic("activity"): _Needs(kafka.partitions, _LOG, _ANY_RECORD | _THREE_DAYS),
        kafka.topic("profiles"): _Needs(
            kafka.partitions, _COMPACTED, _SMALL_SEGMENTS | _COMPACTED_DAILY
        ),
        kafka.topic("status.profilers"): _Needs(kafka.partitions, _COMPACTED, _SMALL_SEGMENTS),
    }


def _check_partitions(name: str, found: int, need: _Needs) -> None:
    if found == need.partitions:
        return
    if need.table:
        raise InputError(
            f'The topic "{name}" has {found} partitions, and partitions under [kafka] is '
            f"{need.partitions}, so the events of one auction would not meet. Set partitions to "
            f'match all input topics, or add "{need.table}" to rekey under [kafka].'
        )
    raise InputError(
        f'The topic "{name}" has {found} partitions where this config needs {need.partitions}. '
        "A service keeps the partitions that it began with: set partitions under [kafka] back, "
        "or start a new service under another prefix."
    )


def _create(admin: Any, topics: dict[str, dict[str, Any]]) -> None:
    for topic in admin.create_topics(topics, TIMEOUT_MS, raise_errors=False)["topics"]:
        name, error = topic["name"], for_code(topic["error_code"])
        configs = topics[name]["configs"]
        if error in (PolicyViolationError, InvalidConfigurationError) and _TUNING & configs.keys():
            allowed = {key: value for key, value in configs.items() if key not in _TUNING}
            _create(admin, {name: topics[name] | {"configs": allowed}})
        elif error not in (NoError, TopicAlreadyExistsError):  # another worker was quicker
            cause = topic["error_message"] or error.__name__
            raise InputError(
                f'Kafka did not create the topic "{name}": {cause}. Check replication under '
                "[kafka], or create the topics that docs/operations.md lists."
            )

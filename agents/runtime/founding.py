"""How a worker joins a service, and how the first of them founds it."""

import logging
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from kafka.errors import AuthorizationError

from agents.plan import TUNABLE, Plan
from agents.runtime.service import Revision, Service, read_backtest
from agents.settings.cluster import ClusterSettings
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.topics import ensure_topics, repair_topics
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from state.header import check_fingerprint, differences
from state.migrations.folders import find_state
from state.settings import OutcomeSettings, StateSettings
from streams.examples import NEVER
from streams.kafka.control import Change, ServiceMetadata, read_control, send_command
from streams.kafka.reports import LearnerReport, read_report

_FOUNDING_S = 120

_log = logging.getLogger(__name__)


class WorkerConfig(Protocol):
    @property
    def kafka(self) -> KafkaSettings: ...
    @property
    def state(self) -> StateSettings: ...
    @property
    def outcomes(self) -> OutcomeSettings: ...
    @property
    def cluster(self) -> ClusterSettings: ...
    def plan(self) -> Plan: ...
    def applied_tables(self) -> dict[str, Any]: ...
    def revised(self, tables: Mapping[str, Any]) -> tuple[Plan, Sources]: ...


def join_service(config: WorkerConfig, *, accept_loss: bool = False) -> Service:
    """Found the service, or check the config against those that it has had."""
    plan, kafka, state = config.plan(), config.kafka, config.state
    if plan.has_stock_model and (state.checkpoints or state.start_from):
        raise InputError(
            "A stock River model's state is a pickle, which a worker reads only from its own "
            'folder. Remove checkpoints and start_from under [state], or use kind = "fm" or "lr".'
        )
    if plan.identity and not plan.history:
        raise InputError("Live, the profilers make the links of [identity]. Add [history] too.")
    if plan.history:
        Pseudonyms.from_environment()
    fingerprint, tables = service_fingerprint(plan, kafka), config.applied_tables()
    optional = {"profiles": plan.history is not None, "outcomes": config.outcomes.record}
    ensure_topics(kafka, plan.kinds, **optional)
    repair_topics(kafka, plan.kinds, **optional)
    where = f'the service with the prefix "{kafka.prefix}"'
    with Cluster(kafka) as cluster:
        if (metadata := read_control(cluster).metadata) is None:
            with suppress(AuthorizationError):  # under ACLs, only the learner may found it
                send_command(kafka, _draft(cluster, plan, state.start_from, fingerprint))
            metadata = _first_metadata(cluster)
        if state.start_from and metadata.backtest is None:
            raise InputError(
                f"[state] start_from is set, but {where} has already begun without a backtest. "
                "Remove start_from, or start a new service under another prefix."
            )
        changes = read_control(cluster).changes
        known = [change.fingerprint for change in changes] or [metadata.fingerprint]
        if all(differences(own, fingerprint) for own in known):
            check_fingerprint(known[-1], fingerprint, where, can_apply=True)
        is_new = all(_untuned(change.tables) != _untuned(tables) for change in changes)
        if is_new and not differences(known[-1], fingerprint):
            with suppress(AuthorizationError):
                send_command(kafka, next_change(cluster, changes, tables, fingerprint))
            changes = read_control(cluster).changes
    first = Change(number=0, tables=tables, fingerprint=fingerprint, after=NEVER)
    service = Service(
        (Revision(first, *config.revised(tables)),),
        *(config.revised, kafka, find_state(state, metadata.service), config.outcomes),
        *(metadata, accept_loss, config.cluster.scheduler),
    ).following(changes)
    *earlier, latest = service.revisions
    if _untuned(latest.change.tables) != _untuned(tables):
        _log.warning("The service has another config than this worker's file, and that one holds")
        return service
    tuned = replace(latest, plan=latest.plan.tuned(plan.tuning()))
    return replace(service, revisions=(*earlier, tuned))


def next_change(
    cluster: Cluster, changes: list[Change], tables: dict[str, Any], fingerprint: dict[str, Any]
) -> Change:
    oldest = (read_report(cluster, LearnerReport) or LearnerReport()).config
    return Change(number=len(changes), tables=tables, fingerprint=fingerprint, oldest=oldest)


def service_fingerprint(plan: Plan, kafka: KafkaSettings) -> dict[str, Any]:
    inputs = {f"kafka.topics.{kind}s": kafka.input_topic(kind) for kind in plan.kinds}
    return plan.fingerprint() | inputs | {"kafka.partitions": kafka.partitions}


def _untuned(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that each worker takes from its own file."""
    found = dict(tables)
    for name, keys in TUNABLE.items():
        found[name] = {key: own for key, own in tables.get(name, {}).items() if key not in keys}
    return found


def _first_metadata(cluster: Cluster) -> ServiceMetadata:
    """Of several founders, the first wins."""
    deadline = time.monotonic() + _FOUNDING_S
    while (metadata := read_control(cluster).metadata) is None:
        if time.monotonic() > deadline:
            raise ConnectionError(
                "No worker has founded the service, and this one may not write to the control "
                "topic. Start the learner, with the rights of its role."
            )
        time.sleep(0.2)
    return metadata


def _draft(
    cluster: Cluster, plan: Plan, backtest: Path | None, fingerprint: dict[str, Any]
) -> ServiceMetadata:
    metadata = ServiceMetadata(
        service=uuid.uuid4().hex[:16], fingerprint=fingerprint, tuning=plan.tuning()
    )
    inputs = [p for kind in plan.kinds for p in cluster.partitions(cluster.kafka.input_topic(kind))]
    if backtest is None:
        offsets = cluster.starts(inputs)
    else:  # what the backtest has seen must not count twice
        metadata.backtest, end = read_backtest(backtest, plan)
        offsets = cluster.first_after(inputs, end)
    for (topic, number), offset in offsets.items():
        metadata.origin.setdefault(topic, {})[number] = offset
    return metadata

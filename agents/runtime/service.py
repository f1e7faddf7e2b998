"""What all workers of one service agree on, and how the first of them founds it."""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kafka.errors import AuthorizationError

from agents.plan import Plan
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster, Partition
from bidloop_contract.kafka.topics import ensure_topics, repair_topics
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from state.checkpoints import Checkpoints
from state.header import StateHeader, check_fingerprint
from state.migrations import READABLE_FORMATS, STATE_FORMAT
from state.migrations.folders import find_state
from state.settings import StateSettings
from streams.kafka.control import ServiceMetadata, read_control, send_command

_FOUNDING_S = 120


@dataclass(frozen=True)
class Service:
    plan: Plan
    sources: Sources
    kafka: KafkaSettings
    state: StateSettings
    metadata: ServiceMetadata
    accept_loss: bool = False
    """The operator has agreed to go on past records that are gone or cannot be joined."""

    @property
    def worker(self) -> str:
        return f"{socket.gethostname()}:{os.getpid()}"

    @property
    def header(self) -> StateHeader:
        return StateHeader(service=self.metadata.service, fingerprint=self.metadata.fingerprint)

    @property
    def attributes(self) -> bool:
        """Whether conversions without an id go from the rekeyer to the profilers, and on."""
        return self.sources.attributes_live()

    def checkpoints(self, unit: str, saved_in: str | None) -> Checkpoints:
        """`saved_in` is where the unit's earlier checkpoints went."""
        place = self.state.checkpoint_place
        used = saved_in == place and not self.accept_loss
        return Checkpoints(place, f"{self.metadata.service}/{unit}", used=used)

    def origin(self, partition: Partition) -> int:
        topic, number = partition
        return self.metadata.origin.get(topic, {}).get(number, 0)

    def backtest(self) -> Path | None:
        """The backtest's folder, for a stage that has no state of its own yet."""
        if self.metadata.backtest is None:
            return None
        folder = self.state.start_from
        if folder is None or _read_backtest(folder, self.plan)[0] != self.metadata.backtest:
            raise InputError(
                f"This service began from a backtest with weights_sha256 {self.metadata.backtest}, "
                "and no checkpoint replaces it yet. Point start_from under [state] at its folder."
            )
        return folder


def join_service(
    plan: Plan, sources: Sources, kafka: KafkaSettings, state: StateSettings, *, accept_loss: bool
) -> Service:
    """Found the service, or check the config against that of its founder."""
    if plan.model.kind == "river" and (state.checkpoints or state.start_from):
        raise InputError(
            "A stock River model's state is a pickle, which a worker reads only from its own "
            'folder. Remove checkpoints and start_from under [state], or use kind = "fm" or "lr".'
        )
    if plan.history:
        Pseudonyms.from_environment()
    fingerprint = service_fingerprint(plan, kafka)
    ensure_topics(kafka, plan.kinds, profiles=plan.history is not None)
    repair_topics(kafka, plan.kinds, profiles=plan.history is not None)
    with Cluster(kafka) as cluster:
        metadata = read_control(cluster).metadata
        if metadata is None:
            with suppress(AuthorizationError):  # under ACLs, only the learner may found it
                send_command(kafka, _draft(cluster, plan, state.start_from, fingerprint))
            metadata = _first_metadata(cluster)
    where = f'the service with the prefix "{kafka.prefix}"'
    check_fingerprint(metadata.fingerprint, fingerprint, where)
    if state.start_from and metadata.backtest is None:
        raise InputError(
            f"[state] start_from is set, but {where} has already begun without a backtest. "
            "Remove start_from, or start a new service under another prefix."
        )
    return Service(plan, sources, kafka, find_state(state, metadata.service), metadata, accept_loss)


def service_fingerprint(plan: Plan, kafka: KafkaSettings) -> dict[str, Any]:
    inputs = {f"kafka.topics.{kind}s": kafka.input_topic(kind) for kind in plan.kinds}
    return plan.fingerprint() | inputs | {"kafka.partitions": kafka.partitions}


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
        metadata.backtest, end = _read_backtest(backtest, plan)
        offsets = cluster.first_after(inputs, end)
    for (topic, number), offset in offsets.items():
        metadata.origin.setdefault(topic, {})[number] = offset
    return metadata


def _read_backtest(folder: Path, plan: Plan) -> tuple[str, int]:
    """Its weights' hash and the end of its logs."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        stated = json.loads((folder / "state" / "format.json").read_bytes())["format"]
        fingerprint = json.loads((folder / "state" / "fingerprint.json").read_bytes())
        weights, end = summary["weights_sha256"], int(summary["end"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"[state] start_from: {folder} is not the output of a backtest on logs with times "
            f"({error}). Give the folder that `bidloop backtest --out` wrote."
        ) from None
    if stated not in READABLE_FORMATS:
        raise InputError(
            f"[state] start_from: {folder} has state format {stated}, and this release reads "
            f"up to {STATE_FORMAT}. Run the backtest again with this release."
        )
    check_fingerprint(fingerprint, plan.fingerprint(), f"the backtest in {folder}")
    return weights, end

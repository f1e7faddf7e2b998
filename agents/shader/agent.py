"""Learns the chance of winning from the auctions topic, and publishes the shader to bidders."""

import logging
from collections.abc import AsyncIterable
from contextlib import closing
from time import monotonic

from agents.runtime.faust_hooks import Fetch
from agents.runtime.fetches import Slices
from agents.runtime.monitoring.recent import SEEN, Recent
from agents.runtime.role_app import RoleApp
from agents.runtime.service import Service
from agents.runtime.task import Task, TaskContext
from agents.runtime.task_manager import Role
from bidloop_contract.kafka.shading_topics import read_outcome, read_shader, shader_records
from bidloop_contract.models.shading import Shader
from streams.kafka.outbox import Outbox
from streams.kafka.reports import ShaderReport, now

_PUBLISH_S = 5.0
_BYTES_A_SECOND = 200_000  # a large shader is published less often, since each bidder fetches it

_log = logging.getLogger(__name__)


def role(service: Service) -> Role:
    topics = {service.kafka.topic("auctions"): 1}
    return Role("shader", topics, ShaderTask, ShaderReport)


def add_agent(app: RoleApp) -> None:
    @app.agent(app.inputs)
    async def shader(fetches: AsyncIterable[Fetch]) -> None:
        """Won and lost bids in, shaders out."""
        async for fetch in fetches:
            await app.step_tasks(fetch)


class ShaderTask(Task):
    """After a crash it goes on from the last shader that it published, so nothing counts twice."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context, "shader")
        self._outbox = context.cleanup.enter_context(closing(Outbox(self.kafka, self.name)))
        self.offsets = self.cluster.starts(self.cluster.partitions(self.kafka.topic("auctions")))
        self.expendable = [self.kafka.topic("auctions")]
        self._shader, self._auctions, self._rejected = Shader(), 0, 0
        self._recent = Recent()
        self._published_at: int | None = None
        try:
            if found := read_shader(self.cluster):
                head, data = found
                self._shader, self._published_at = Shader.from_bytes(data), now()
                self._auctions, self._rejected = head.auctions, head.rejected
                self.offsets = {p: head.offsets.get(p[1], at) for p, at in self.offsets.items()}
        except ValueError as error:
            _log.warning("The shader learns anew from the auctions that Kafka holds: %s", error)
        self._published, self._next_publishing = self._auctions, 0.0

    def step(self, slices: Slices) -> None:
        learned, rejected = self._auctions, self._rejected
        for partition, piece in slices.items():
            for record in piece.records:
                if (told := read_outcome(record.value)) is None:
                    self._rejected += 1
                else:
                    self._shader.learn(told.context, told.bid, told.won, told.minimum_to_win)
                    self._auctions += 1
            self.offsets[partition] = piece.end
        learned, rejected = self._auctions - learned, self._rejected - rejected
        self._recent.add({SEEN: learned + rejected, "rejected": rejected}, now())
        if self._auctions > self._published and monotonic() >= self._next_publishing:
            self._publish()

    def describe(self) -> ShaderReport:
        return ShaderReport(
            recent={"auction": self._recent.tally(now())},
            auctions=self._auctions,
            rejected=self._rejected,
            published=self._published,
            published_at=self._published_at,
        )

    def _publish(self) -> None:
        data = self._shader.to_bytes()
        offsets = {number: offset for (_, number), offset in self.offsets.items()}
        counts = {"auctions": self._auctions, "rejected": self._rejected}
        with self._outbox.transaction():
            for key, value in shader_records(data, offsets=offsets, **counts).items():
                self._outbox.send(self.kafka.topic("shading"), value, key)
        self._published, self._published_at = self._auctions, now()
        self._next_publishing = monotonic() + max(_PUBLISH_S, len(data) / _BYTES_A_SECOND)

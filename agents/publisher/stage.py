"""The stage that turns a cut into a version, or into the reason why there is none."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from agents.learner.snapshots import Snapshot
from agents.plan import Plan
from agents.publisher.manifests import manifest_of
from bidloop_contract.arrays import Array, pack, unpack
from bidloop_contract.config.goals import Goals
from bidloop_contract.durations import format_time
from bidloop_contract.errors import InputError
from bidloop_contract.models.manifest import Version
from bidloop_contract.models.outputs import P_CLICK
from online_models.distillation.contributions import AverageRow, contributions
from online_models.distillation.distiller import Distiller
from online_models.distillation.gate import judge
from online_models.distillation.slimming import halved, row_bytes
from online_models.distillation.student import Student
from online_models.distillation.training_batches import training_batches_of
from online_models.export.model import GraphError, ModelFile
from online_models.layout import Layout
from state.migrations import READABLE_FORMATS, STATE_FORMAT
from state.migrations.publisher import upgrade_publisher

__all__ = ["PublishDecision", "Publisher"]

HOLDS_BEFORE_RESTART = 3
FEWEST_LABELS = 50
"""Before so many, a head predicts little but its prior of about one half."""
_EXPLAINED_ROWS = 1024


@dataclass(frozen=True)
class PublishDecision:
    version: Version | None
    """None if the candidate was held."""
    record: dict[str, Any]
    """JSON: what was decided, why, and on which figures. docs/publishing.md has the keys."""
    model: ModelFile | None = None


class _HeldError(Exception):
    """A candidate stays back. The message says why."""


class Publisher:
    """Distils, slims, exports, checks and gates. The same snapshots give the same versions."""

    def __init__(self, plan: Plan) -> None:
        self.next_version = 1
        self.plan = plan
        self._distiller = Distiller(plan.net, plan.model.seed, plan.goals.head_names)
        self._in_service: ModelFile | None = None
        self._holds = 0
        self._traffic = np.zeros((0, len(plan.layout.columns)), np.int32)
        self._threads = ThreadpoolController()

    def consider(self, snapshot: Snapshot) -> PublishDecision:
        record: dict[str, Any] = {
            "version": None,
            "time": format_time(snapshot.time),
            "cause": snapshot.cause,
        }
        record |= {"published": False, "reason": None, "heads": {}}
        self._traffic = snapshot.traffic.slots[-_EXPLAINED_ROWS:].copy()
        try:
            # One thread, since sums in another order would give another model.
            with self._threads.limit(limits=1, user_api="blas"), np.errstate(all="ignore"):
                return self._publish(snapshot, record)
        except (_HeldError, GraphError) as held:
            self._holds += 1
            if isinstance(held, GraphError) or self._holds % HOLDS_BEFORE_RESTART == 0:
                self._distiller.restart()
            return PublishDecision(None, record | {"reason": str(held)})

    def serve(self, version: Version) -> None:
        """Judge the next candidate against this version, as after a rollback."""
        try:
            self._in_service = ModelFile.from_bytes(version.onnx)
        except GraphError:
            self._in_service = None

    def follow(self, plan: Plan) -> None:
        """Take snapshots of another plan from now on. The net keeps what it can."""
        earlier, self.plan = self.plan, plan
        if plan is earlier:
            return
        names = {P_CLICK: P_CLICK}
        for was, head in plan.goals.kept_from(earlier.goals):
            names |= {head.name: was.name, head.value: was.value}
        self._distiller.follow(plan.goals.head_names, names)
        self._traffic = plan.layout.translated(self._traffic, earlier.layout)

    def contributions(self) -> list[dict[str, Any]]:
        """How far each field moves each head's score, on average over the last snapshot's traffic.

        The unit is that of the score: 0.1 is about 10% of a small probability or of a value.
        """
        if self._in_service is None or not len(self._traffic):
            return []
        student = self._in_service.student
        traffic = student.layout.translated(self._traffic, self.plan.layout)
        _, parts = contributions(student, self._in_service.average, traffic)
        return [
            {
                "field": student.layout.fields[field].name,
                "head": head,
                "mean_abs": float(sizes[field]),
            }
            for head, sizes in zip(student.links, np.abs(parts).mean(axis=0).T, strict=True)
            for field in np.argsort(-sizes, kind="stable")
        ]

    def to_bytes(self) -> bytes:
        arrays, distiller = self._distiller.state()
        model = self._in_service.to_bytes() if self._in_service else b""
        arrays |= {"in_service": np.frombuffer(model, np.uint8), "traffic": self._traffic}
        facts = {"format": STATE_FORMAT, "next_version": self.next_version, "holds": self._holds}
        return pack(arrays, facts | {"distiller": distiller})

    @classmethod
    def from_bytes(cls, plan: Plan, data: bytes) -> Self:
        stored, facts = unpack(data)
        if facts["format"] not in READABLE_FORMATS:
            raise InputError(
                f"The publisher's state has format {facts['format']} and this release reads "
                f"up to {STATE_FORMAT}. Run the release that wrote it."
            )
        arrays = {name: array.copy() for name, array in stored.items()}
        publisher = cls(plan)
        publisher.next_version, publisher._holds = facts["next_version"], facts["holds"]
        publisher._traffic = arrays["traffic"]
        upgrade_publisher(facts, [*map(vars, plan.layout.fields)])
        publisher._distiller.restore(arrays, facts["distiller"])
        if model := arrays["in_service"].tobytes():
            publisher._in_service = ModelFile.from_bytes(model)
        return publisher

    def _publish(self, snapshot: Snapshot, record: dict[str, Any]) -> PublishDecision:
        snapshot = _without_untaught_heads(snapshot, self.plan.goals).crossed(self.plan.layout)
        latest = snapshot.traffic.slots[-_EXPLAINED_ROWS:]
        student, model = self._candidate(snapshot, latest, record)
        examples = model.check(student, latest)
        heads = snapshot.teacher.order
        verdict = judge(
            partial(model.score, names=heads),
            partial(self._score_in_service, student.layout) if self._in_service else None,
            snapshot.teacher,
            snapshot.traffic,
            snapshot.seen,
            snapshot.unseen,
        )
        trust = self._distiller.trust(snapshot.teacher)
        record["heads"] = {h: own | {"net_share": trust[h]} for h, own in verdict.heads.items()}
        if verdict.faults:
            raise _HeldError("; ".join(verdict.faults[:3]))
        onnx = model.to_bytes()
        by_labels = any("log_loss" in figures for figures in verdict.heads.values())
        reason = (
            "no worse than the version in service" if by_labels else "agrees with the online models"
        )
        record |= {"version": self.next_version, "published": True, "reason": reason}
        record["size"]["bytes"] = len(onnx)
        manifest = manifest_of(self.plan, snapshot, record, onnx, examples)
        self._in_service, self._holds = model, 0
        self.next_version += 1
        return PublishDecision(Version(manifest, onnx), record, model)

    def _score_in_service(self, layout: Layout, slots: Array) -> Array:
        """It may be from before a change of the features. One that is gone is missing."""
        assert self._in_service
        own = self._in_service.layout.translated(slots, layout)
        return self._in_service.score(own, self.plan.goals.head_names)

    def _candidate(
        self, snapshot: Snapshot, latest: Array, record: dict[str, Any]
    ) -> tuple[Student, ModelFile]:
        """One that is too large gets half precision at any cost, and then loses more rows."""
        teacher, most = snapshot.teacher, self.plan.publish.max_size
        batches = training_batches_of(teacher, snapshot.traffic, snapshot.seen)
        student = self._distiller.distil(teacher, batches)
        if not student.is_finite():
            raise GraphError("some weights are not finite")
        for attempt, budget in enumerate((self.plan.net.slimming / 2, np.inf, np.inf)):
            student, cost = halved(student, snapshot.traffic.slots, budget)
            average = AverageRow.of(student, latest)
            model = ModelFile.of(student, average, self.plan.missing, teacher.content)
            record["size"] = {
                "slots": len(student.slots),
                "pruned": teacher.pruned,
                "half_precision": student.factors.dtype == np.float16,
                "cost": teacher.pruning_cost + cost,
            }
            if (excess := model.size - most) <= 0:
                return student, model
            if attempt == 1:
                embedded = student.slots[: len(student.embeddings) - 1]
                teacher = teacher.without_least(excess // row_bytes(teacher) + 64, embedded)
                student = self._distiller.student(teacher, batches)
        raise _HeldError(
            f"its net, its creatives and its exact fields' values alone take {model.size:,} bytes, "
            f"and max_size under [publish] is {most:,}. Raise that, or make fewer fields exact"
        )


def _without_untaught_heads(snapshot: Snapshot, goals: Goals) -> Snapshot:
    """A goal can join a later version. Without clicks, a bid would be far too high."""
    fewest, heads = 1 if snapshot.cause == "end" else FEWEST_LABELS, dict(snapshot.teacher.heads)
    for head in goals.heads:
        parent = goals.steps.get(head.goal if head.of_views else head.after or "")
        own = heads.get(head.name)
        untaught = own and own.hazard_shares is not None and len(snapshot.seen[head.name]) < fewest
        if untaught or (parent and parent.name not in heads):
            for name in [head.name] if head.of_views else [head.name, head.value]:
                heads.pop(name, None)
    if (
        not heads
        or not len(snapshot.traffic)
        or (P_CLICK in heads and len(snapshot.seen[P_CLICK]) < fewest)
    ):
        raise _HeldError("too few labels have closed yet")
    return replace(snapshot, teacher=replace(snapshot.teacher, heads=heads))

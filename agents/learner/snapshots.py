"""What the learner hands the publisher: its models at one moment, and examples around it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from bidloop_contract.arrays import Float32s, Int8s, Int32s, Int64s
from online_models.content.published import Content
from online_models.goal_outputs import GoalOutputs
from online_models.layout import Field, Layout
from online_models.teacher import Link, Teacher, TeacherHead
from state.migrations.snapshots import read_snapshot
from streams.columns import Columns, pack_tree


@dataclass(frozen=True)
class Traffic(Columns):
    """Rows that were scored, oldest first."""

    due: Int64s
    slots: Int32s
    """[n, W] int32."""
    scores: Float32s
    """[n, H] float32: the online models' scores then, in the teacher's order. NaN for none."""


@dataclass(frozen=True)
class Labelled(Columns):
    """Examples that the online models learned from, oldest first."""

    due: Int64s
    slots: Int32s
    """[n, W] int32."""
    score: Float32s
    """The online model's score just before it learned this example. For a bucket, the log of
    that bucket's own hazard. For a value, the log of the amount expected in that bucket."""
    label: Float32s
    """0 or 1, or the amount, capped as the online model caps it."""
    weight: Float32s
    """For a negative that was sampled, one over its chance."""
    bucket: Int8s


_Rows = TypeVar("_Rows", Traffic, Labelled)


@dataclass(frozen=True)
class Snapshot:
    time: int
    """The teacher and the samples hold only what was due by then."""
    cause: str
    """"schedule", "drift", "change" or "end", which is a log's end and has no gate examples."""
    horizons: Mapping[str, int | None]
    """By goal head, the longest bucket edge that has closed."""
    teacher: Teacher
    traffic: Traffic
    seen: Mapping[str, Labelled]
    """These two are the latest rows, by head, and at most `net.sample` of each. On thin traffic
    they overlap with the last snapshot's."""
    unseen: Mapping[str, Labelled]
    """For the gate: the labels that fell due after `time`, within a quarter of `publish.every`."""

    def crossed(self, configured: Layout) -> Self:
        """Its rows have the `configured` fields. This adds the teacher's found crosses."""

        def widened(rows: _Rows) -> _Rows:
            return replace(rows, slots=self.teacher.layout.translated(rows.slots, configured))

        seen, unseen = (
            {head: widened(rows) for head, rows in own.items()} for own in (self.seen, self.unseen)
        )
        return replace(self, traffic=widened(self.traffic), seen=seen, unseen=unseen)

    def to_bytes(self) -> bytes:
        teacher = self.teacher
        return pack_tree(
            {
                "marks": [self.time, self.cause, self.horizons],
                "teacher": {
                    **vars(teacher),
                    "layout": [vars(field) for field in teacher.layout.fields],
                    "heads": {name: vars(head) for name, head in teacher.heads.items()},
                    "outputs": teacher.outputs and vars(teacher.outputs),
                    "content": teacher.content and teacher.content.to_tree(),
                },
                "traffic": self.traffic.arrays(),
                "samples": [
                    {head: rows.arrays() for head, rows in own.items()}
                    for own in (self.seen, self.unseen)
                ],
            }
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored = read_snapshot(data)
        parts = stored["teacher"]
        parts |= {
            "layout": Layout(tuple(map(Field.from_json, parts["layout"]))),
            "heads": {
                name: TeacherHead(**head | {"link": Link(head["link"])})
                for name, head in parts["heads"].items()
            },
            "order": tuple(parts["order"]),
            "outputs": parts["outputs"] and GoalOutputs(**parts["outputs"]),
            "content": parts.get("content") and Content.from_tree(parts["content"]),
        }
        seen, unseen = (
            {head: Labelled(**rows) for head, rows in own.items()} for own in stored["samples"]
        )
        time, cause, horizons = stored["marks"]
        return cls(
            time, cause, horizons, Teacher(**parts), Traffic(**stored["traffic"]), seen, unseen
        )

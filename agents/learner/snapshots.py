"""What the learner hands the publisher: its models at one moment, and examples around it."""

from dataclasses import dataclass
from typing import Any, Self

from bidloop_contract.arrays import Float32s, Int8s, Int32s, Int64s, pack, unpack
from online_models.layout import Field, Layout
from online_models.teacher import Link, Teacher, TeacherHead
from streams.columns import Columns


@dataclass(frozen=True)
class Traffic(Columns):
    """Rows that were scored, oldest first."""

    due: Int64s
    slots: Int32s
    """[n, W] int32."""
    scores: Float32s
    """[n, 3] float32: the online models' scores then, in the order of HEADS. NaN for none."""


@dataclass(frozen=True)
class Labelled(Columns):
    """Examples that the online models learned from, oldest first."""

    due: Int64s
    slots: Int32s
    """[n, W] int32."""
    score: Float32s
    """The online model's score just before it learned this example. For a bucket, the log of
    that bucket's own hazard. For a value, the log of the first order expected in that bucket."""
    label: Float32s
    """0 or 1, or the first order's value, capped as the online model caps it."""
    weight: Float32s
    """1, or for a negative that was sampled, one over its chance."""
    bucket: Int8s


_SAMPLES = {"traffic": Traffic} | dict.fromkeys(
    ["clicks", "buckets", "values", "gate_clicks", "gate_buckets"], Labelled
)


@dataclass(frozen=True)
class Snapshot:
    time: int
    """The teacher and the samples hold only what was due by then."""
    cause: str
    """One of "schedule", "drift" and "end", which is a log's end and has no gate examples."""
    horizon: int | None
    """The longest bucket edge that has closed."""
    teacher: Teacher
    traffic: Traffic
    """This and the next three are the latest rows, at most `net.sample` of each. On thin
    traffic they overlap with the last snapshot's."""
    clicks: Labelled
    buckets: Labelled
    values: Labelled
    gate_clicks: Labelled
    """This and the next fell due after `time`, within a quarter of `publish.every`."""
    gate_buckets: Labelled

    def to_bytes(self) -> bytes:
        teacher = self.teacher
        arrays = {"slots": teacher.slots, "hazard_shares": teacher.hazard_shares}
        for name in _SAMPLES:
            arrays |= {f"{name}.{key}": a for key, a in getattr(self, name).arrays().items()}
        for name, head in teacher.heads.items():
            arrays |= {f"{name}.weights": head.weights, f"{name}.factors": head.factors}
        facts = {
            "cut": [self.time, self.cause, self.horizon],
            "fields": [vars(field) for field in teacher.layout.fields],
            "vocabulary": teacher.vocabulary,
            "heads": {name: [h.link, h.bias, h.copied] for name, h in teacher.heads.items()},
        }
        return pack(arrays, facts)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored, facts = unpack(data)
        arrays = {name: array.copy() for name, array in stored.items()}
        heads = {
            name: TeacherHead(
                Link(link), bias, arrays[f"{name}.weights"], arrays[f"{name}.factors"], copied
            )
            for name, (link, bias, copied) in facts["heads"].items()
        }
        layout = Layout(tuple(map(Field.from_json, facts["fields"])))
        teacher = Teacher(
            layout, arrays["slots"], facts["vocabulary"], heads, arrays["hazard_shares"]
        )
        samples: dict[str, Any] = {
            name: kind(**{key: arrays[f"{name}.{key}"] for key in kind.__annotations__})
            for name, kind in _SAMPLES.items()
        }
        time, cause, horizon = facts["cut"]
        return cls(time, cause, horizon, teacher, **samples)

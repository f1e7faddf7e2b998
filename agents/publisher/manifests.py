"""What a version's manifest says of it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.learner.snapshots import Snapshot
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.durations import format_duration
from bidloop_contract.models.manifest import ExampleRow, Manifest
from bidloop_contract.models.outputs import P_CONVERSION, P_VIEW_CONVERSION, VALUE, of_goal
from online_models.export.raw_rows import Signature
from online_models.layout import IndexSource
from streams.features import CAMPAIGN

_USUAL_SHARE, _USUAL_ROWS = 0.99, 100
_EXAMPLE_ROWS = 8


def manifest_of(
    plan: Plan,
    snapshot: Snapshot,
    record: Mapping[str, Any],
    onnx: bytes,
    examples: tuple[dict[str, Array], dict[str, Array]],
) -> Manifest:
    """`examples` are made-up rows, and their outputs."""
    teacher, (rows, outputs) = snapshot.teacher, examples
    signature, known = (
        Signature.of(teacher.layout, teacher.vocabulary),
        teacher.vocabulary[CAMPAIGN],
    )
    goals = _goals(plan, snapshot, list(outputs))
    default = plan.goals.default or plan.join.goal_name
    return Manifest(
        version=record["version"],
        trained_until=record["time"],
        sha256=hashlib.sha256(onnx).hexdigest(),
        categorical=signature.categorical,
        numeric=signature.numeric,
        inputs=signature.inputs,
        outputs=list(outputs),
        missing=list(plan.missing),
        usual=_usual_fields(snapshot),
        horizon=_spelled(snapshot.horizons.get(plan.goals.steps[plan.goals.default].name)),
        goals=goals,
        default_goal=default,
        campaigns={
            name: {"goal": goal, "window": format_duration(window)}
            for name, (goal, window) in plan.goals.campaigns.items()
            if name in known
        },
        gate={key: record[key] for key in ("cause", "reason", "heads", "size")},
        examples=[_example(rows, outputs, row) for row in range(_EXAMPLE_ROWS)],
        experiment=plan.experiment.for_bidders() if plan.experiment else None,
    )


def _goals(plan: Plan, snapshot: Snapshot, outputs: list[str]) -> dict[str, Any]:
    """Those that the version predicts."""
    found = {}
    for goal, head in plan.goals.steps.items():
        names = (of_goal(kind, goal) for kind in (P_CONVERSION, P_VIEW_CONVERSION, VALUE))
        if own := [name for name in names if name in outputs]:
            views = plan.goals.views.get(goal)
            found[goal or plan.join.goal_name] = {
                "outputs": own,
                "events": head.events,
                "window": format_duration(head.window),
                "after": head.after,
                "view_window": _spelled(views.window if views else None),
                "horizon": _spelled(snapshot.horizons.get(head.name)),
            }
    return found


def _spelled(duration: int | None) -> str | None:
    return None if duration is None else format_duration(duration)


def _usual_fields(snapshot: Snapshot) -> list[str]:
    layout, slots = snapshot.teacher.layout, snapshot.traffic.slots
    return [
        field.name
        for field in layout.having(IndexSource.HASHED, IndexSource.EXACT, IndexSource.NUMBER)
        if len(slots) >= _USUAL_ROWS
        and np.mean(slots[:, layout.column_of(field.name)] != field.missing_slot) >= _USUAL_SHARE
    ]


def _example(rows: dict[str, Array], outputs: dict[str, Array], row: int) -> ExampleRow:
    inputs = {name: values[row].tolist() for name, values in rows.items()}
    return ExampleRow(
        categorical=inputs.get("categorical", []),
        numeric=[None if np.isnan(number) else number for number in inputs.get("numeric", [])],
        time=inputs.get("time"),
        outputs={name: float(values[row]) for name, values in outputs.items()},
    )

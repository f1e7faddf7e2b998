"""What a version predicts for creatives of which it knows only the content."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bidloop.bidder.scoring.scorer import Scorer
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.models.outputs import EXPECTED_VALUE
from online_models.distillation.network import forward, pool
from online_models.distillation.residual import as_input
from online_models.distillation.student import Student
from online_models.export.model import ModelFile
from online_models.layout import IndexSource
from streams.creatives.catalogue import Catalogue
from streams.creatives.settings import CreativeSettings


def rank_drafts(
    scorer: Scorer, model: ModelFile, file: Path, row: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], list[str]]:
    """Each draft's id and outputs, best first, and sentences on what was skipped.

    The fields that `row` leaves out are those of the average row.
    """
    if not (content := model.content):
        raise InputError(f"Version {scorer.manifest.version} was made without [creatives].")
    catalogue = Catalogue(CreativeSettings(files=(file,), **content.models), model.missing or ())
    drafts, layout = catalogue.read(), model.layout
    if not drafts.ids:
        raise InputError(" ".join([f"{file}: no draft can be read.", *catalogue.problems()]))
    if unknown := sorted(drafts.blocks.keys() - {*content.blocks}):
        raise InputError(
            f"{file}: the drafts have {unknown[0].partition('.')[0]}s, and the version's catalogue "
            "had none, or encoded them in another way. Give drafts the same kinds of content."
        )
    means = {
        n: own.predict(drafts.blocks, len(drafts.ids)) for n, own in content.regressions.items()
    }
    slots = model.slots(scorer.encoder.encode([row]))
    student, slots = by_content(model.student, layout.column_of(content.field), means, slots)
    rows, given = student.rows_of(slots), {*row, *row.get("features", ()), content.field}
    if "time" in row:
        given |= {field.name for field in layout.having(IndexSource.HOUR, IndexSource.WEEKDAY)}
    is_given = np.array([[given.issuperset(f.parts or [f.name])] for f in layout.fields])
    table = np.where(is_given, pool(layout, student.table, rows), model.average.table)
    embedded = np.where(is_given, student.embedded(rows), model.average.embedded)
    scores = student.scores_of_sums(table.sum(axis=1)) + forward(student.layers, embedded)[-1]
    outputs = student.outputs_of(student.calibrate(scores), slots[:, 0])
    return [
        {"id": drafts.ids[at], **{name: float(own[at]) for name, own in outputs.items()}}
        for at in np.argsort(-outputs[EXPECTED_VALUE], kind="stable")
    ], catalogue.problems()


def by_content(
    student: Student, column: int, means: Mapping[str, Array], slots: Array
) -> tuple[Student, Array]:
    """A student that also has these creatives, and the one row of `slots` with each of them."""
    by_head = [means[name].astype(np.float32) for name in student.links]
    layout, count, first = student.layout, len(by_head[0]), len(student.layout.fields)
    new = layout.slot_count + np.arange(count)
    added: dict[str, Array] = {
        "slots": new,
        "weights": np.stack([own[:, 0] for own in by_head], axis=1),
        "factors": np.hstack([own[:, 1:] for own in by_head]),
        "embeddings": as_input(by_head[0][:, 1:], student.embeddings.shape[1]),
    }
    longer: dict[str, Any] = {
        name: np.insert(getattr(student, name), first, own, axis=0) for name, own in added.items()
    }
    slots = np.tile(slots, (count, 1))
    slots[:, column] = new
    for cross in layout.having(IndexSource.CROSS):
        if layout.columns[column].name in cross.parts:
            slots[:, layout.column_of(cross.name)] = cross.rare_slot
    return replace(student, **longer), slots

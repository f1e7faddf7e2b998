"""Why a version predicts what it does for one row."""

import difflib
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np

from bidloop.bidder.scoring.scorer import Scorer
from bidloop.versions.drafts import by_content
from bidloop_contract.arrays import Array
from bidloop_contract.models.manifest import Manifest
from online_models.content.published import Content
from online_models.distillation.contributions import output_contributions
from online_models.export.model import ModelFile
from online_models.layout import NO_SLOT, Field, IndexSource
from streams.features import CAMPAIGN

_EVENT_KEYS = {"id", "time", "received", "campaign", "user", "price", "observable", "features"}


def explain(scorer: Scorer, model: ModelFile, row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON in which, for each output, `average` plus the fields' `adds` is the `prediction`."""
    tensors = scorer.encoder.encode([row])
    student, slots = model.student, model.slots(tensors)
    outputs = output_contributions(student, model.average, slots)
    learned = (student.rows_of(slots)[0] >= len(student.layout.fields)) | (slots[0] == NO_SLOT)
    names = np.array([column.name for column in student.layout.columns])
    fields: list[dict[str, Any]] = [
        {
            "field": field.name,
            "value": _shown(field, scorer.manifest, tensors),
            "known": bool(learned[names == field.name].all()),
            "adds": {name: float(parts[position]) for name, (_, parts) in outputs.items()},
        }
        for position, field in enumerate(student.layout.fields)
    ]
    prediction = {name: float(a[0]) for name, a in scorer.run(tensors).outputs.items()}
    for field, own in zip(student.layout.fields, fields, strict=True):
        if field.width > 1 and field.parts:  # a graph of format 1 weighs this sequence by attention
            for name, (average, parts) in outputs.items():
                own["adds"][name] += prediction[name] - average - float(parts.sum())
    if (content := model.content) and (adds := _added_by_content(model, content, slots)):
        next(own for own in fields if own["field"] == content.field)["content_adds"] = adds
    if CAMPAIGN not in scorer.manifest.categorical:
        del fields[0]
    fields.sort(key=lambda field: -abs(field["adds"]["expected_value"]))
    return {
        "version": scorer.manifest.version,
        "average": {name: average for name, (average, _) in outputs.items()},
        "fields": fields,
        "prediction": prediction,
    }


def unused_keys(manifest: Manifest, row: Mapping[str, Any]) -> list[str]:
    """A sentence for each key of the row that the version does not read, which may be a typo."""
    known = [*manifest.categorical, *manifest.numeric]
    nested = row.get("features")
    sentences = []
    for key in [*row, *(nested if isinstance(nested, Mapping) else ())]:
        if key not in known and key not in _EVENT_KEYS:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f' Did you mean "{close[0]}"?' if close else ""
            sentences.append(f'version {manifest.version} has no field "{key}".{hint}')
    return sentences


def _added_by_content(model: ModelFile, content: Content, slots: Array) -> dict[str, float]:
    """What the row's creative would add if it had no labels of its own."""
    layout = model.layout
    column = layout.column_of(content.field)
    if not len(place := np.flatnonzero(content.slots == slots[0, column])):
        return {}
    means = {head: own[place] for head, own in content.means.items()}
    student, unshown = by_content(model.student, column, means, slots)
    outputs = output_contributions(student, model.average, unshown)
    field = layout.fields.index(layout.columns[column])
    return {name: float(parts[field]) for name, (_, parts) in outputs.items()}


def _shown(field: Field, manifest: Manifest, tensors: Mapping[str, Array]) -> str | None:
    """The value as the model received it, "" if missing, and None for a cross."""
    if field.source is IndexSource.CROSS:
        return None
    if field.source is IndexSource.NUMBER:
        number = tensors["numeric"][0, manifest.numeric.index(field.name)]
        return "" if np.isnan(number) else f"{number:g}"
    if field.source in (IndexSource.HOUR, IndexSource.WEEKDAY):
        moment = datetime.fromtimestamp(int(tensors["time"][0]), UTC)
        return moment.strftime("%H:00 UTC" if field.source is IndexSource.HOUR else "%A")
    columns = [column for column, name in enumerate(manifest.categorical) if name == field.name]
    return ",".join(filter(None, (tensors["categorical"][0, column] for column in columns)))

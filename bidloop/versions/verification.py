"""Checks a scorer in another language against this one."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from bidloop.bidder import Model, RowError
from bidloop_contract.errors import InputError
from bidloop_contract.models.manifest import ExampleRow, Manifest

Row = dict[str, Any]

# Each catches one slip: another encoding, Java's modified UTF-8, normalising, trimming, folding.
_TEXTS = (
    *("", None, "never seen", "NA", "null", "Straße", "caf\u00e9", "cafe\u0301", " padded "),
    *("Москва", "東京", "서울", "القاهرة", "नमस्ते", "😀", "𠮷野家", "a\0b", 'q"\\\n', "x" * 200),
    *(0, -17, 2**63 - 1, True, False),
)
_NUMBERS = (None, 0, -1, 1e-9, 0.1, 0.5, 1 - 1e-9, 1, 2.5, 1000, 16_777_217, 1e30)
_MONDAY = 1_767_571_200


@dataclass
class Difference:
    """How many rows of one output are off, and the one that is furthest."""

    off: int = 0
    largest: float = -1.0
    line: int = 0
    theirs: float = math.nan
    ours: float = math.nan


@dataclass
class Comparison:
    rows: int = 0
    differences: dict[str, Difference] = field(default_factory=dict)

    @property
    def agree(self) -> bool:
        return not any(difference.off for difference in self.differences.values())


def probe_rows(manifest: Manifest) -> list[Row]:
    """The same rows for the same manifest: its examples, then awkward values in their fields."""
    known = [_as_row(manifest, example) for example in manifest.examples]
    names = list(dict.fromkeys(manifest.categorical))
    rows: list[Row] = [*known, {}]
    for turn, text in enumerate(_TEXTS):
        awkward = {name: [text] if manifest.categorical.count(name) > 1 else text for name in names}
        rows += [awkward, *(known[turn % len(known)] | {name: awkward[name]} for name in names)]
    for turn, number in enumerate(_NUMBERS):
        rows += [known[turn % len(known)] | {name: number} for name in manifest.numeric]
    for name in names:
        if (width := manifest.categorical.count(name)) > 1:
            values = [f"value {at}" for at in range(width + 1)]
            rows += [known[-1] | {name: given} for given in ([], values[:1], values, [None, 7])]
    # Hour and weekday are features too, so the rows are about an hour apart.
    return [{"time": _MONDAY + at * 3601} | row for at, row in enumerate(rows)]


def compare_answers(model: Model, answers: Path, rows: Path | None, tolerance: float) -> Comparison:
    """Score each row, and measure how far the answer in the same place is from ours."""
    manifest = model.manifest
    found = Comparison(0, {name: Difference() for name in manifest.outputs})
    questions = _read_lines(rows) if rows else enumerate(probe_rows(manifest), 1)
    for question, answer in zip_longest(questions, _read_lines(answers)):
        if question is None or answer is None:
            raise InputError(
                f"{answers} has {'fewer' if question else 'more'} lines than there are rows in "
                f"{rows or 'the output of `bidloop models probes`'}. Give one answer for each row."
            )
        line, theirs = answer
        if theirs.get("version", manifest.version) not in (manifest.version, str(manifest.version)):
            raise InputError(
                f"{answers}, line {line}: this is not from version {manifest.version}."
            )
        for name, ours in _score(model, rows, *question).items():
            value = theirs.get(name)
            if type(value) is not float and not (type(value) is int and abs(value) < 2**63):
                raise InputError(f'{answers}, line {line}: "{name}" must be there, as a number.')
            gap = abs(value - ours) / max(1.0, abs(ours)) if math.isfinite(value) else math.inf
            difference = found.differences[name]
            difference.off += gap > tolerance
            if gap > difference.largest:
                found.differences[name] = Difference(difference.off, gap, line, value, ours)
        found.rows += 1
    if not found.rows:
        raise InputError(f"{rows} has no rows.")
    return found


def _as_row(manifest: Manifest, example: ExampleRow) -> Row:
    row: Row = dict(zip(manifest.numeric, example.numeric, strict=True))
    for name, text in zip(manifest.categorical, example.categorical, strict=True):
        row[name] = [*row.get(name, []), text] if manifest.categorical.count(name) > 1 else text
    return row


def _score(model: Model, path: Path | None, line: int, row: Row) -> dict[str, float]:
    try:
        if "time" in model.manifest.inputs and row.get("time") is None:
            raise RowError('the row needs the "time" at which it was scored')
        return {name: float(values[0]) for name, values in model.score([row]).outputs.items()}
    except RowError as error:
        raise InputError(f"{path}, line {line}: {error}.") from None


def _read_lines(path: Path) -> Iterator[tuple[int, Row]]:
    line = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    if not isinstance(content := json.loads(text), dict):
                        raise ValueError
                    yield line, content
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}, line {line}: each line must be one JSON object.") from None

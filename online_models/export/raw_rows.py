"""A version's raw inputs: their names, made-up rows of them, and their slots in plain numpy."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.config.history import PREFIX as HISTORY
from bidloop_contract.events.feature_text import missing_numbers, spelled
from online_models.layout import CROSS_MODULUS, CROSS_MULTIPLIER, IndexSource, Layout
from streams.features import CAMPAIGN

Vocabulary = Mapping[str, Mapping[str, int]]

_TEXTS = (
    "example",
    "4",
    "4.50",
    "true",
    "True",
    "München",
    "東京",
    "Москва",
    "القاهرة",
    "🙂",
    " a,b ",
    "x" * 70,
)
_NUMBERS = (0.0, 1.0, -1.0, 0.1, 2.5, 37.0, 1e-9, 123456.0, -4e7, 3e38)
_SOME_MONDAY = 1_736_121_600


@dataclass(frozen=True)
class Signature:
    text_columns: list[int]
    """The column of slots that each column of the `categorical` input feeds."""
    categorical: list[str]
    numeric: list[str]
    inputs: list[str]

    @classmethod
    def of(cls, layout: Layout, vocabulary: Vocabulary) -> Self:
        """Logs without campaigns give a model without that input, unless it is the only one."""
        texts = list(range(len(layout.categorical)))
        others = [field for field in layout.fields[1:] if field.source is not IndexSource.CROSS]
        if others and not vocabulary.get(CAMPAIGN):
            texts = texts[1:]
        present = {
            "categorical": texts,
            "numeric": layout.numeric,
            "time": layout.having(IndexSource.HOUR, IndexSource.WEEKDAY),
        }
        names = [layout.categorical[column] for column in texts]
        return cls(texts, names, layout.numeric, [name for name in present if present[name]])


def made_up_rows(layout: Layout, vocabulary: Vocabulary, count: int) -> dict[str, Array]:
    """Inputs with several scripts, missing and unseen values, and numbers on buckets' edges.

    The first row is all missing. Only exact fields get real values, which the graph holds anyway.
    """
    signature, rng = Signature.of(layout, vocabulary), np.random.default_rng(0)
    texts = np.full((count, len(signature.categorical)), "", object)
    for column, name in zip(texts.T, signature.categorical, strict=True):
        known = [text for text in islice(vocabulary.get(name, ()), count) if text.isprintable()]
        choices = ["", "", *_TEXTS, *known, *(str(n) for n in range(8) if not known)]
        column[1:] = [choices[pick] for pick in rng.integers(len(choices), size=count - 1)]
        column[1 : 1 + len(known[:3])] = known[:3]
    numbers = np.full((count, len(layout.numeric)), np.nan, np.float32)
    for column, field in zip(numbers.T, layout.having(IndexSource.NUMBER), strict=True):
        column[1:] = rng.choice([np.nan, *_NUMBERS, *rng.choice(field.edges, 8)], count - 1)
    time = _SOME_MONDAY + rng.integers(14 * 86_400, size=count)
    rows = {"categorical": texts, "numeric": numbers, "time": time}
    return {name: rows[name] for name in signature.inputs}


def slots_of(
    layout: Layout, vocabulary: Vocabulary, rows: Mapping[str, Array], missing: tuple[str, ...] = ()
) -> Array:
    """What the preprocessing graph must give, worked out a field at a time."""
    from streams.hashing import murmur3  # slow to load, and only this check needs it

    signature, count = Signature.of(layout, vocabulary), len(next(iter(rows.values())))
    texts = np.full((count, len(layout.categorical)), "", object)
    texts[:, signature.text_columns] = rows.get("categorical", "")
    for column, given in enumerate(texts.T):
        given[:] = [spelled(text, missing, name=column == 0) for text in given]
    hashes = murmur3(texts.ravel().tolist()).reshape(texts.shape).astype(np.int64)
    slots = np.empty((count, len(layout.columns)), np.int32)
    indices: dict[str, Array] = {}
    for column, field in enumerate(layout.columns):
        if field.source is IndexSource.HASHED:
            index = np.where(hashes[:, column] == 0, field.size, hashes[:, column] % field.size)
        elif field.source is IndexSource.EXACT:
            known = vocabulary.get(field.name, {})
            found = np.array([known.get(text, field.rare_slot) for text in texts[:, column]])
            index = np.where(texts[:, column] == "", field.size, found - field.offset)
        elif field.source is IndexSource.NUMBER:
            numbers = rows["numeric"][:, layout.numeric.index(field.name)]
            passed = np.searchsorted(np.array(field.edges, np.float32), numbers, side="right")
            none = [] if field.name.startswith(HISTORY) else missing_numbers(missing)
            absent = np.isnan(numbers) | np.isin(numbers, np.array(none, np.float32))
            index = np.where(absent, field.size, passed)
        elif field.source is IndexSource.HOUR:
            index = rows["time"] // 3600 % 24
        elif field.source is IndexSource.WEEKDAY:
            index = (rows["time"] // 86_400 + 3) % 7
        else:
            index = np.zeros(count, np.int64)
            for part in field.parts:
                index = (index * CROSS_MULTIPLIER + indices[part]) % CROSS_MODULUS
            index %= field.size
        indices[field.name] = index
        slots[:, column] = np.where(index == field.size, field.missing_slot, field.offset + index)
    return slots

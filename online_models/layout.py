"""Which features there are, and how a value finds its slot.

An event's features pass through three forms:

- a record, as `streams.features` describes it: what travels.
- slots, int32 [n, W]: one per column. Each field owns a range of slots, so that a huge field
  cannot trample a small one.
- rows: where a table of weights keeps a slot. Only slots in use have one, found by a key.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array
from streams.features import CAMPAIGN, feature_record
from streams.named_columns import Dtype

NO_SLOT = -1
"""Stands for the padding of a multi-valued field, and for a missing campaign. It adds nothing."""
CROSS_MULTIPLIER = 1_000_000_007
CROSS_MODULUS = 2**31 - 1

_MAGNITUDES = np.exp2(np.arange(-10.0, 31.0))
DEFAULT_EDGES = tuple(
    np.concatenate([-_MAGNITUDES[::-2], [0, 2.0**-100], _MAGNITUDES]).astype(np.float32).tolist()
)
"""Powers of two from 0.001 to a billion, coarser below zero. Zero has a bucket of its own."""


class IndexSource(IntEnum):
    """Where a field's index, its slot less its offset, comes from."""

    HASHED = 0
    """MurmurHash3 of the text, modulo the size."""
    EXACT = 1
    """A vocabulary: no two values share a slot."""
    NUMBER = 2
    """How many of the edges are at or below the float32 value."""
    HOUR = 3
    """0 to 23, in UTC."""
    WEEKDAY = 4
    """0 for Monday, in UTC."""
    CROSS = 5
    """From 0, for each part: (so far × CROSS_MULTIPLIER + the part's index) mod CROSS_MODULUS.
    Then modulo the size. A missing part has the index `size`, an unknown exact one `size + 1`."""


@dataclass(frozen=True)
class Field:
    name: str
    source: IndexSource
    size: int
    width: int = 1
    """How many columns it takes. More than one for a multi-valued field."""
    edges: tuple[float, ...] = ()
    parts: tuple[str, ...] = ()
    """A cross's fields."""
    offset: int = 0

    @classmethod
    def from_json(cls, keys: Mapping[str, Any]) -> Self:
        """From what `vars` gave."""
        lists = {name: tuple(keys[name]) for name in ("edges", "parts")}
        return cls(**{**keys, **lists, "source": IndexSource(keys["source"])})

    @property
    def missing_slot(self) -> int:
        """The slot of an empty value."""
        return NO_SLOT if self.width > 1 or self.name == CAMPAIGN else self.offset + self.size

    @property
    def rare_slot(self) -> int:
        """Stands in for every slot of this field that is not in use."""
        return self.offset + self.size + 1

    def holds(self, slots: Any) -> Any:
        """Whether a slot, or each of an array, is a value's own slot in this field."""
        return (self.offset <= slots) & (slots < self.offset + self.size)


@dataclass(frozen=True)
class Layout:
    """Fields in column order: campaign, other text, numbers, hour and weekday, crosses."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, fields: Sequence[Field]) -> "Layout":
        """The fields, given their offsets."""
        placed, offset = [], 0
        for field in fields:
            placed.append(replace(field, offset=offset))
            offset += field.size + 2
        return cls(tuple(placed))

    def having(self, *sources: IndexSource) -> list[Field]:
        return [field for field in self.fields if field.source in sources]

    @cached_property
    def columns(self) -> tuple[Field, ...]:
        """The field of each column of slots."""
        return tuple(field for field in self.fields for _ in range(field.width))

    def column_of(self, name: str) -> int:
        return self._first_columns[name]

    def columns_of(self, field: Field) -> slice:
        return slice(first := self.column_of(field.name), first + field.width)

    @cached_property
    def offsets(self) -> Array:
        """Each field's first slot."""
        return np.array([field.offset for field in self.fields])

    @cached_property
    def starts(self) -> Array:
        """Each field's first column."""
        return np.array([self.column_of(field.name) for field in self.fields])

    @cached_property
    def _first_columns(self) -> dict[str, int]:
        return {field.name: column for column, field in reversed(list(enumerate(self.columns)))}

    @cached_property
    def categorical(self) -> list[str]:
        """The names of the text inputs. A multi-valued field repeats its name."""
        return [f.name for f in self.columns if f.source in (IndexSource.HASHED, IndexSource.EXACT)]

    @cached_property
    def numeric(self) -> list[str]:
        return [field.name for field in self.having(IndexSource.NUMBER)]

    @cached_property
    def exact(self) -> list[str]:
        return [field.name for field in self.having(IndexSource.EXACT)]

    @cached_property
    def record(self) -> Dtype:
        """The features that it reads."""
        texts = {
            field.name: field.width for field in self.having(IndexSource.HASHED, IndexSource.EXACT)
        }
        return feature_record(texts, self.numeric, self.exact)

    def kept_from(self, earlier: "Layout") -> list[tuple[Field, Field]]:
        """The fields that mean the same in both, each as it was and as it is."""
        before = {replace(field, offset=0, width=1): field for field in earlier.fields}
        pairs = ((before.get(replace(field, offset=0, width=1)), field) for field in self.fields)
        return [(old, field) for old, field in pairs if old]

    def translated(self, slots: Array, earlier: "Layout") -> Array:
        """Rows of the `earlier` layout's slots, in this one. A field that they lack is missing,
        and a cross follows from its parts."""
        if earlier.fields == self.fields:
            return slots
        kept, sources = self.kept_from(earlier), np.full(len(self.columns), -1)
        shifts = np.zeros(len(self.columns), np.int32)
        for old, field in kept:
            own = np.arange(min(old.width, field.width)) + earlier.column_of(old.name)
            sources[self.columns_of(field)][: len(own)] = own
            shifts[self.columns_of(field)] = field.offset - old.offset
        found = slots.take(sources, axis=1).astype(np.int32, copy=False)
        if shifts.any():
            np.add(found, shifts, out=found, where=found != NO_SLOT)
        found[:, sources < 0] = [
            self.columns[at].missing_slot for at in np.flatnonzero(sources < 0)
        ]
        for field in {*self.having(IndexSource.CROSS)} - {field for _, field in kept}:
            found[:, self.column_of(field.name)] = self.crossed(field, found)
        return found

    def crossed(self, cross: Field, slots: Array) -> Array:
        """The slot of each row in a cross of these fields."""
        mixed = np.zeros(len(slots), np.int64)
        for column in map(self.column_of, cross.parts):
            own, part = slots[:, column], self.columns[column]
            indexes = np.where(own == NO_SLOT, part.size, own - part.offset)
            mixed = (mixed * CROSS_MULTIPLIER + indexes) % CROSS_MODULUS
        return cross.offset + mixed % cross.size

    @property
    def slot_count(self) -> int:
        return self.fields[-1].rare_slot + 1

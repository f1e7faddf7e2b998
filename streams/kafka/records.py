"""Many records' bytes in one buffer, so that none of them needs a Python object."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, overload

import numpy as np

from bidloop_contract.arrays import Array

PADDING = 64
"""So many bytes follow the last value, since scanners read ahead."""
_MOST_BYTES = 2**31 - 1
_NONE = -1


@dataclass(frozen=True, eq=False)
class Values(Sequence[bytes]):
    """Byte strings. In `data`, a zero byte follows each."""

    data: Array
    starts: Array
    sizes: Array

    def __post_init__(self) -> None:
        if len(self.data) > _MOST_BYTES:
            raise ValueError("one batch of records has over 2 GiB")

    @classmethod
    def of(cls, values: Sequence[bytes | None]) -> "Values":
        """None is taken for no bytes."""
        if isinstance(values, Values):
            return values
        filled = [value or b"" for value in values]
        sizes = np.fromiter(map(len, filled), np.int64, len(filled))
        data = np.frombuffer(b"\0".join([*filled, bytes(PADDING)]), np.uint8)
        return cls(data, np.cumsum(sizes + 1) - sizes - 1, sizes)

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, at: int) -> bytes: ...
    @overload
    def __getitem__(self, at: slice | Array) -> Self: ...
    def __getitem__(self, at: int | slice | Array) -> bytes | Self:
        if isinstance(at, slice | np.ndarray):
            return replace(self, starts=self.starts[at], sizes=self.sizes[at])
        return self.data[self.starts[at] :][: self.sizes[at]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        data, spans = self.data.data, zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return (bytes(data[start : start + size]) for start, size in spans)

    def start_with(self, prefix: bytes) -> Array:
        """Which of them do."""
        rows = np.flatnonzero(self.sizes >= len(prefix))
        heads = np.ndarray(len(self.data) - len(prefix), f"V{len(prefix)}", self.data, strides=(1,))
        found = np.zeros(len(self), np.bool_)
        found[rows] = heads[self.starts[rows]].view(f"S{len(prefix)}") == prefix
        return found


class Record(NamedTuple):
    offset: int
    timestamp: int | None
    """In milliseconds."""
    key: bytes | None
    value: bytes | None


OFFSET, TIMESTAMP, KEY, KEY_SIZE, VALUE, VALUE_SIZE = range(6)


@dataclass(frozen=True, eq=False)
class Records(Sequence[Record]):
    """Records of one Kafka partition, in order."""

    data: Array
    table: Array
    """[n, 6] int64, by the columns above. What a record lacks has the size, or the time, −1."""

    @classmethod
    def of(cls, records: Iterable[Any]) -> "Records":
        """From any objects with the fields of a `Record`."""
        if isinstance(records, Records):
            return records
        listed = list(records)
        parts = [part for record in listed for part in (record.key, record.value)]
        joined, table = Values.of(parts), np.empty((len(listed), 6), np.int64)
        table[:, OFFSET] = [record.offset for record in listed]
        table[:, TIMESTAMP] = [_NONE if r.timestamp is None else r.timestamp for r in listed]
        sizes = np.where([part is None for part in parts], _NONE, joined.sizes)
        table[:, KEY:] = np.stack([joined.starts, sizes], axis=1).reshape(-1, 4)
        return cls(joined.data, table)

    @property
    def offsets(self) -> Array:
        return self.table[:, OFFSET]

    @property
    def times_us(self) -> Array:
        """0 for a record without a time."""
        return np.maximum(self.table[:, TIMESTAMP], 0) * 1000

    @property
    def values(self) -> Values:
        return Values(self.data, self.table[:, VALUE].copy(), self.table[:, VALUE_SIZE].clip(0))

    def keyed(self, key: bytes) -> list[int]:
        """Where the records with this key are."""
        rows = np.flatnonzero(self.table[:, KEY_SIZE] == len(key))
        keys = Values(self.data, self.table[rows, KEY], self.table[rows, KEY_SIZE])
        return rows[keys.start_with(key)].tolist()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Record]:
        return map(self._record, self.table.tolist())

    @overload
    def __getitem__(self, at: int) -> Record: ...
    @overload
    def __getitem__(self, at: slice | Array) -> Self: ...
    def __getitem__(self, at: int | slice | Array) -> Record | Self:
        if isinstance(at, slice | np.ndarray):
            return replace(self, table=self.table[at])
        return self._record(self.table[at].tolist())

    def _record(self, row: list[int]) -> Record:
        offset, time, key, key_size, value, value_size = row
        return Record(
            offset,
            None if time == _NONE else time,
            None if key_size < 0 else self.data[key : key + key_size].tobytes(),
            None if value_size < 0 else self.data[value : value + value_size].tobytes(),
        )

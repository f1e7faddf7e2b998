"""What the readers of all formats offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.files import headers


class LogFile(ABC):
    name: str
    header: list[str]
    separator: str | None = None
    """Of delimited text."""
    first_rows: Sequence[Sequence[str]] = ()
    """Likewise."""
    has_true_numbers = False
    """Its numbers come as text with a point, whatever mark its own text has."""
    title: Sequence[Sequence[str]] = ()
    """The rows above the header."""

    @abstractmethod
    def has(self, column: str) -> bool: ...

    @abstractmethod
    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        """The rows, cut at the same places whichever columns are asked for.

        With `rough`, rows that are blank or broken may be among them, if that is quicker.
        """


class Partition(LogFile):
    """A file with the columns that its path holds. A column of its own beats them."""

    def __init__(
        self, file: LogFile, values: Mapping[str, str | None], layout: ColumnMapping
    ) -> None:
        own = set(map(plain, file.header))
        names = [name for name in values if plain(name) not in own]
        places = headers.locate(layout, names, file.name)
        self._file, self._values = file, {c: values[names[at]] for c, at in places.items()}
        self.name, self.header, self.title = file.name, [*file.header, *names], file.title
        self.separator, self.has_true_numbers = file.separator, file.has_true_numbers
        self.first_rows = file.first_rows

    def has(self, column: str) -> bool:
        return column in self._values or self._file.has(column)

    def batches(self, columns: Sequence[str], rough: bool = False) -> Iterator[Rows]:
        for rows in self._file.batches([c for c in columns if c not in self._values], rough):
            for column in filter(self._values.__contains__, columns):
                value = pl.Series([self._values[column]], dtype=pl.String)
                rows.columns[column] = value.new_from_index(0, len(rows.positions))
            yield rows

"""Finding the header among a file's first rows, and the config's columns in the header."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bidloop_contract.errors import InputError
from bidloop_contract.limits import MAX_COLUMNS
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain

HEAD_ROWS = 60

_NAME_OF_A_TIME = re.compile(
    r"(?!no|bad|invalid|unknown)(?:[a-z]+[ _.]?)?(?:time|timestamp|date)|(?:\w+_)?ts|\w+[ _]at",
    re.IGNORECASE,
)


def locate(layout: ColumnMapping, header: Sequence[str], file: str) -> dict[str, int]:
    """Where in the header each column of the layout is. An exact name beats a similar one."""
    if len(header) > MAX_COLUMNS:
        raise too_wide(file)
    plainly = [plain(name) for name in header]
    features, found = set(layout.features.values()), {}
    for column in layout.wanted():
        for name in (f"features.{column}", column) if column in features else (column,):
            similar = plain(name)
            places = [at for at, cell in enumerate(header) if cell == name]
            places = places or [at for at, cell in enumerate(plainly) if cell == similar]
            if len(places) > 1:
                raise InputError(
                    f'{file}: columns {places[0] + 1} and {places[1] + 1} are both "{column}". '
                    "Rename one of them."
                )
            if places:
                found[column] = places[0]
                break
    return found


def too_wide(file: str) -> InputError:
    return InputError(f"{file}: it has more than the limit of {MAX_COLUMNS:,} columns.")


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    """How many cells most rows have."""
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width] * min(width, 3), width), default=0)


def find_header(rows: Sequence[Sequence[str]], layout: ColumnMapping) -> tuple[int, int]:
    """The row that names most of the layout's columns, and how many it names.

    Where none names any, it is the first row that is as full as the rows below.
    """
    wanted = {plain(column) for column in layout.wanted()}
    wanted |= {plain(f"features.{column}") for column in layout.features.values()}
    scores = [len(wanted & set(map(plain, row))) for row in rows]
    if best := max(scores, default=0):
        return scores.index(best), best
    return first_full_row(rows), 0


def first_full_row(rows: Sequence[Sequence[str]]) -> int:
    """The first row below any title, which fills fewer cells."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filter(None, filled))
    enough = (middle := usual[len(usual) // 2]) - (middle > 3) if usual else 0
    # pandas leaves the name of its index empty.
    indexed = [len(row) > 1 and not row[0] and all(row[1:]) for row in rows]
    return next((at for at, count in enumerate(filled) if count + indexed[at] >= enough), 0)


def is_another_header(cells: Sequence[str], own: Sequence[str]) -> bool:
    """Whether a row has half of a header's plain names, or is all words and names a time."""
    names = re.split(r"[,;|\t]", cells[0]) if len(cells) == 1 else cells
    words = [name for name in names if re.match(r"\W*[^\W\d]", name)]
    if len(set(map(plain, words)) & set(own)) >= max(min(len(names), len(own)) / 2, 2):
        return True
    is_full = len(words) == len(names) >= max(len(own) - 1, 2)
    return is_full and any(map(_NAME_OF_A_TIME.fullmatch, words))


def rows_above_warning(rows: Sequence[Sequence[str]], header: int, file: str) -> str | None:
    """A title is passed over in silence, but not what may be events."""
    width = sum(map(bool, rows[header]))
    full = sum(sum(map(bool, row)) > max(width * 0.6, 2) for row in rows[:header])
    return f"{file}: {full} full rows stand above the header, and are not read." if full else None

"""Audiences as CSV, and seed lists."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from bidloop.audiences.audiences import Audience
from bidloop.audiences.forgotten import replace_file
from bidloop.audiences.labels import users_in
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import REFUSED, Pseudonyms
from streams.files.plain_table import LINE, read_table

_HEADER = "pseudonym,score"
# The letter keeps a spreadsheet from taking 1234567890123e45 for a number.
_PSEUDONYM = re.compile(r"u([0-9a-f]{16})")


def write_audience(path: Path, audience: Audience) -> None:
    pairs = zip(audience.users.tolist(), audience.scores.tolist(), strict=True)
    rows = (f"u{user:016x},{max(score, 0):.6f}" for user, score in pairs)
    replace_file(path, "\n".join([_HEADER, *rows, ""]))


def remove_from_audiences(folder: Path, users: Collection[int]) -> list[Path]:
    """Returns the files that held any of them. One that a spreadsheet has saved counts too."""
    changed = []
    for path in sorted(folder.glob("*.csv")):
        lines = path.read_bytes().splitlines(keepends=True)
        found = (_PSEUDONYM.search(line.replace(b"\0", b"").decode("latin-1")) for line in lines)
        kept = [
            line
            for line, match in zip(lines, found, strict=True)
            if not (match and int(match[1], 16) in users)
        ]
        if len(kept) < len(lines):
            replace_file(path, b"".join(kept))
            changed.append(path)
    return changed


def read_seeds(path: Path, pseudonyms: Pseudonyms, warn: Callable[[str], None]) -> Array:
    """From a table with the column `user`, or from an audience."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    table = read_table(path, [], [], warn, optional=["user", "pseudonym"])
    users = users_in(table, path, pseudonyms).to_numpy(writable=True)
    for row, text in enumerate(table["pseudonym"]):
        if text and not (match := _PSEUDONYM.fullmatch(text.strip())):
            raise InputError(f'{path}, line {table[LINE][row]}: "pseudonym" holds no pseudonym.')
        if text and match:
            users[row] = int(match[1], 16)
    if not (users > REFUSED).any():
        raise InputError(f'{path}: it names no users. Give it a column with the header "user".')
    return np.unique(users[users > REFUSED])

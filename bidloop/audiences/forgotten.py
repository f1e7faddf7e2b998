"""The list of forgotten users, by pseudonym. Whatever reads logs or writes audiences obeys it."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms

FORGOTTEN_FILE = "forgotten.txt"


def read_forgotten(folder: Path, pseudonyms: Pseudonyms) -> Array:
    path = folder / FORGOTTEN_FILE
    if not path.exists():
        return np.empty(0, np.uint64)
    heading, *lines = path.read_text("utf-8-sig", errors="replace").splitlines() or [""]
    if heading.strip() != _heading(pseudonyms):
        raise InputError(
            f"{path} lists users under another key, so they would be remembered again. Set "
            f"{KEY_VARIABLE} to the key with which they were forgotten."
        )
    for number, line in enumerate(lines, 2):
        if not re.fullmatch(r"\s*([0-9a-f]{16}\s*)?", line):
            raise InputError(f"{path}, line {number}: this is no pseudonym. Restore the file.")
    return np.array([int(line, 16) for line in lines if line.strip()], np.uint64)


def note_forgotten(folder: Path, pseudonyms: Pseudonyms, users: Iterable[int]) -> None:
    known = {*read_forgotten(folder, pseudonyms).tolist(), *users}
    lines = [_heading(pseudonyms), *(f"{user:016x}" for user in sorted(known))]
    replace_file(folder / FORGOTTEN_FILE, "\n".join([*lines, ""]))


def replace_file(path: Path, content: str | bytes) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def _heading(pseudonyms: Pseudonyms) -> str:
    return f"# Users whom bidloop must not remember, under the key {pseudonyms.check}"

"""Reads the catalogue's files, and has their content encoded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError, needs_extra
from bidloop_contract.events.feature_text import spelled
from streams.creatives.settings import CreativeSettings
from streams.creatives.vectors import MAX_CREATIVES, CreativeVectors
from streams.files.plain_table import LINE, read_table
from streams.hashing import murmur3

if TYPE_CHECKING:
    from streams.creatives.encoders import Encoder

MAX_NUMBERS = 2048
_WORDS = 512
_MEDIA = "image", "video"
_NAMED = 20
"""So many problems are named, and the others counted."""


@dataclass(frozen=True)
class _Entry:
    place: str
    folder: Path
    content: dict[str, str]
    """Its cells that are not empty, by column."""


class Catalogue:
    def __init__(self, settings: CreativeSettings, missing: tuple[str, ...] = ()) -> None:
        """`missing` are the config's words for no value."""
        self._settings, self._missing = settings, missing
        self._encoders: dict[str, Encoder] = {}
        self._stamps: dict[Path, object] = {}
        self._problems: list[str] = []

    def read(self, progress: Callable[[float], None] | None = None) -> CreativeVectors:
        """A creative none of whose content can be read is left out. See `problems`."""
        self._problems, self._stamps = [], {file: _stamp(file) for file in self._settings.files}
        entries = self._entries()
        found: dict[str, dict[str, Array]] = {}
        for done, (name, entry) in enumerate(sorted(entries.items())):
            for block, vector in self._vectors(name, entry):
                found.setdefault(block, {})[name] = vector
            if progress:
                progress((done + 1) / len(entries))
        if len(lengths := [block for block in found if block.startswith("vector")]) > 1:
            one, other = (entries[min(found[block])].place for block in lengths[:2])
            raise InputError(f"{other}: the vector has another length than that of {one}.")
        ids, blocks = sorted({name for own in found.values() for name in own}), {}
        for block, own in sorted(found.items()):
            unknown = np.full_like(next(iter(own.values())), np.nan)
            blocks[block] = np.stack([own.get(name, unknown) for name in ids])
        models = self._settings.model_dump(include={"text_model", "image_model"})
        return CreativeVectors(ids, len(ids), blocks, models)

    def problems(self) -> list[str]:
        """What the last reading skipped."""
        more = len(self._problems) - _NAMED
        return self._problems[:_NAMED] + [f"The catalogue has {more:,} more problems."] * (more > 0)

    def has_changed(self) -> bool:
        """Whether any file that the last reading needed is no longer as it was then."""
        return any(_stamp(file) != was for file, was in self._stamps.items())

    def _entries(self) -> dict[str, _Entry]:
        entries: dict[str, _Entry] = {}
        dialect = self._settings.model_dump(include={"separator", "encoding", "sheet"})
        dialect |= {"texts": ["text", *_MEDIA], "lists": ["vector"], "table": "creatives"}
        for file in self._settings.files:
            table = read_table(file, ["id"], [], self._problems.append, **dialect)
            described = False
            for row in table.iter_rows(named=True):
                place, name = f"{file}, line {row.pop(LINE)}", row.pop("id") or ""
                content = {key: own.strip() for key, own in row.items() if spelled(own or "")}
                described |= bool(content)
                if not (name := spelled(name, self._missing)):
                    self._problems += [f"{place} has no id, and is skipped."] * bool(content)
                    continue
                if name in entries and entries[name].content != content:
                    self._problems.append(f'{place} replaces "{name}" of {entries[name].place}.')
                entries[name] = _Entry(place, file.parent, content)
            if not described:
                raise InputError(
                    f"{file}: no row has any content. Name a column text, image, video or vector."
                )
        if len(entries) > MAX_CREATIVES:
            raise InputError(
                f"The catalogue has {len(entries):,} creatives, and the limit is "
                f"{MAX_CREATIVES:,}. Remove those that no longer run."
            )
        return entries

    def _vectors(self, name: str, entry: _Entry) -> Iterator[tuple[str, Array]]:
        """Each with the name of its block."""
        if text := entry.content.get("text"):
            yield self._encoder("text").fingerprint, self._encoder("text").of_text(text)
            yield "text.words", _hashed_words(text)
        pictures = []
        for kind in (kind for kind in _MEDIA if kind in entry.content):
            encoder, written = self._encoder("image"), entry.content[kind]
            path = entry.folder / written.replace("\\", "/")
            self._stamps[path] = _stamp(path)
            try:
                if "://" in written:
                    raise ValueError("is an address, and only files are read")
                pictures.append(encoder.of_file(path, kind))
            except InputError:
                raise
            except (ValueError, OSError) as error:
                cause = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                self._problems.append(
                    f'{entry.place}: "{written[:200]}" {cause}. "{name}" goes without its {kind}.'
                )
        if pictures:
            yield encoder.fingerprint, np.stack(pictures).mean(axis=0)
        if (vector := _numbers(entry.content.get("vector", ""), entry.place)).size:
            yield f"vector.{len(vector)}", vector

    def _encoder(self, kind: str) -> "Encoder":
        if kind not in self._encoders:
            extra = "creatives-text" if kind == "text" else "creatives"
            with needs_extra(extra, f"A catalogue with {kind}s"):
                from streams.creatives.encoders import Encoder
            self._encoders[kind] = Encoder(getattr(self._settings, f"{kind}_model"), kind)
        return self._encoders[kind]


def _hashed_words(text: str) -> Array:
    """An encoder gives the meaning, and loses much of the wording: a price, a brand, a "!"."""
    hashes = murmur3(re.findall(r"\w+|[^\w\s]", text.casefold())).astype(np.int64)
    counts = np.bincount(hashes % _WORDS, np.where(hashes >> 31, 1, -1), _WORDS)
    vector: Array = (counts / max(float(np.linalg.norm(counts)), 1)).astype(np.float16)
    return vector


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _numbers(text: str, place: str) -> Array:
    """
    >>> _numbers("[1, -0.5]", "").tolist(), _numbers("1 -5e-1", "").tolist()
    ([1.0, -0.5], [1.0, -0.5])
    """
    text = text.strip("[](){} ")
    # Only one separator counts, so that decimal commas fail and are not read as more numbers.
    separator = next((own for own in ";|," if own in text), r"\s+")
    try:
        numbers = np.array(
            [float(own) for own in re.split(separator.replace("|", r"\|"), text) if text]
        )
    except ValueError:
        numbers = np.array([np.nan])
    if not (np.abs(numbers) < 1e9).all() or len(numbers) > MAX_NUMBERS:
        raise InputError(
            f'{place}: the vector must be a list such as "0.1, -0.5", of at most {MAX_NUMBERS:,} '
            "numbers that have decimal points and are below a billion."
        )
    return numbers.astype(np.float32)

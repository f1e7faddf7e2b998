"""Fields that rows lack by mistake. A model scores such rows all the same, and wrongly."""

import difflib
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bidloop_contract.models.manifest import Manifest

_KEYS_JUDGED = 1000
_LONGEST_KEY = 100
_ALIKE = 0.8

_watching = ContextVar("watching", default=True)
_log = logging.getLogger("bidloop.bidder")


@contextmanager
def unwatched() -> Iterator[None]:
    """For rows that are no request's, such as those that build an index."""
    token = _watching.set(False)
    try:
        yield
    finally:
        _watching.reset(token)


class Gaps:
    """Counts the rows that lack a usual field, or misspell any. It warns of each field once."""

    def __init__(self, manifest: Manifest) -> None:
        self.counts: Counter[str] = Counter()
        self._fields, self._usual = {*manifest.categorical, *manifest.numeric}, manifest.usual
        self._texts, self._numbers = (
            {name: names.index(name) for name in self._usual if name in names}
            for names in (manifest.categorical, manifest.numeric)
        )
        self._text_columns = np.array(list(self._texts.values()), int)
        self._number_columns = np.array(list(self._numbers.values()), int)
        self._harmless = {*self._fields, "time", "features"}
        self._meant: dict[str, str] = {}

    def note(self, tensors: Mapping[str, Any], keys: Set[Any], rows: int) -> None:
        if not _watching.get():
            return
        found: dict[str, int] = {}
        if self._texts and not (texts := tensors["categorical"].take(self._text_columns, 1)).all():
            found |= dict(zip(self._texts, (texts == "").sum(0).tolist(), strict=True))
        if self._numbers:
            absent = np.isnan(tensors["numeric"].take(self._number_columns, 1))
            if absent.any():
                found |= dict(zip(self._numbers, absent.sum(0).tolist(), strict=True))
        misspelt = {self._field_like(key): key for key in keys - self._harmless}
        found |= {name: rows for name in misspelt if name and name not in keys}
        for name, count in found.items():
            if count and name not in self.counts:
                _log.warning("%s", _explain(name, misspelt.get(name)))
            if count:
                self.counts[name] += count

    def _field_like(self, key: Any) -> str:
        """The field that a key seems to be meant for, or ""."""
        if key not in self._meant and len(self._meant) + len(self._harmless) < _KEYS_JUDGED:
            names = {name.lower(): name for name in self._fields}
            text = str(key)[:_LONGEST_KEY].lower()
            if close := difflib.get_close_matches(text, names, 1, _ALIKE):
                self._meant[key] = names[close[0]]
            else:
                self._harmless.add(key)
        return self._meant.get(key, "")


def _explain(field: str, key: str | None) -> str:
    if key is None:
        cause = f'lacks "{field}", which nearly all training rows had'
    else:
        cause = f'has the key {key[:_LONGEST_KEY]!r} and not "{field}", which the model reads'
    return f"A row {cause}. It is scored as if that were unknown. This is said only once."

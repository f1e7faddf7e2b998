"""One run's predictions, kept in flat files so that runs can be paired in bounded memory."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bidloop.report.outcomes import Array, Outcomes, Rows, select
from bidloop.report.scorecard import Json, Score
from online_models.metrics import Z_95, log_losses

_BATCH = 1 << 18
_LABEL = "label"


@dataclass(frozen=True)
class Labels:
    """Which closed labels are judged."""

    head: str
    """ "p_click" or "p_conversion"."""
    bucket: int = 0
    since: int = -(2**63)

    def read(self, out: Path, columns: Sequence[str]) -> Iterator[Rows]:
        if self.head == "p_click":
            for rows in Outcomes(out, "impressions").read(["key", "clicked", *columns]):
                yield rows | {_LABEL: rows["clicked"]}
            return
        needed = ["key", "scored_at", "bucket", "converted_in", *columns]
        for rows in Outcomes(out, "buckets").read(needed):
            rows = select(rows, (rows["bucket"] == self.bucket) & (rows["scored_at"] >= self.since))
            yield rows | {_LABEL: rows["converted_in"] >= 0}


class Contest:
    """Every entry's predictions of one head. The first entry is the one to beat."""

    def __init__(self, labels: Labels, folder: Path) -> None:
        self._labels, self._folder = labels, folder / labels.head
        self._folder.mkdir()
        self._digest: bytes | None = None
        self._rows = 0
        self._covered: dict[str, int] = {}

    def enter(self, out: Path, prefixes: Mapping[str, str]) -> None:
        """Take entries from a run, each by its name and the prefix of its column."""
        columns = {name: prefix + self._labels.head for name, prefix in prefixes.items()}
        self._covered |= dict.fromkeys(columns, 0)
        digest, self._rows = hashlib.sha256(), 0
        with ExitStack() as stack:
            files = {
                name: stack.enter_context((self._folder / name).open("wb"))
                for name in (_LABEL, *columns)
            }
            for rows in self._labels.read(out, list(columns.values())):
                digest.update((rows["key"] ^ rows[_LABEL]).tobytes())
                self._rows += len(rows[_LABEL])
                files[_LABEL].write(rows[_LABEL].astype(np.float32).tobytes())
                for name, column in columns.items():
                    files[name].write(rows[column].astype(np.float32).tobytes())
                    self._covered[name] += int(np.count_nonzero(~np.isnan(rows[column])))
        if self._digest not in (None, digest.digest()):
            raise RuntimeError(f"two runs closed different labels for {self._labels.head}")
        self._digest = digest.digest()

    def result(self) -> dict[str, Json]:
        """Each entry's figures, on the rows that all of them predicted.

        An entry that predicted under half of the rows is left out, and takes none away.
        """
        names = [name for name, rows in self._covered.items() if 2 * rows >= max(self._rows, 1)]
        if not names or names[0] != next(iter(self._covered)):
            return {}
        positives = [select(rows, rows[_LABEL]) for rows in self._shared(names)]
        scores = {name: Score(np.concatenate([part[name] for part in positives])) for name in names}
        for rows in self._shared(names):
            losses = {name: log_losses(rows[_LABEL], rows[name]) for name in names}
            for name, score in scores.items():
                score.add(rows[_LABEL], rows[name], losses[name])
                score.excess.add(losses[name] - losses[names[0]])
        return {name: _figures(score) for name, score in scores.items() if score.rows > 1}

    def _shared(self, names: Sequence[str]) -> Iterator[Rows]:
        for start in range(0, self._rows, _BATCH):
            rows = {name: self._read(name, start) for name in (_LABEL, *names)}
            rows[_LABEL] = rows[_LABEL] > 0
            yield select(rows, ~np.isnan(sum(rows[name] for name in names)))

    def _read(self, name: str, start: int) -> Array:
        count = min(_BATCH, self._rows - start)
        return np.fromfile(self._folder / name, np.float32, count, offset=4 * start)


def _figures(score: Score) -> Json:
    figures = score.result()
    del figures["against_online"]
    paired = {"difference": score.excess.value, "margin": Z_95 * score.excess.standard_error}
    return figures | paired

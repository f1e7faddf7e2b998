"""What the net learns from: a snapshot's samples, as offsets and targets for one head each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from bidloop_contract.arrays import Array, Float32s, Float64s, Int32s, Int64s
from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION
from online_models.teacher import Link, Teacher

_LABEL_SHARES = {P_CLICK: 1.0}
_LABEL_SHARE = 0.5
"""The rest of a target is the teacher's prediction. Conversions are few, and alone they overfit."""
_HALF_SHARE_POSITIVES = 200
"""With only so many positives in a sample, labels get half their share."""
_LABEL_SHARE_UNCOPIED = 0.1


class ScoredRows(Protocol):
    """Rows that the online models scored, oldest first."""

    @property
    def due(self) -> Array: ...
    @property
    def slots(self) -> Array: ...
    @property
    def scores(self) -> Array: ...


class LabelledRows(Protocol):
    """Closed labels, oldest first, each with the teacher's score just before it learned it."""

    @property
    def due(self) -> Array: ...
    @property
    def slots(self) -> Array: ...
    @property
    def score(self) -> Array: ...
    @property
    def label(self) -> Array: ...
    @property
    def weight(self) -> Array: ...
    @property
    def bucket(self) -> Array: ...


@dataclass(frozen=True)
class TrainingBatch:
    """`link.predict(offset + the net's residual)` should come near `target`."""

    head: str
    link: Link
    due: Int64s
    slots: Int32s
    offset: Float32s
    target: Float64s
    weight: Float32s
    label: Array | None = None
    """What happened. None where only the teacher's opinion is known."""
    log_share: Array | None = None
    """What to take from an example's score to get the head's: a bucket has part of the hazard."""

    def __len__(self) -> int:
        return len(self.due)

    def __getitem__(self, rows: slice | Array) -> Self:
        arrays: dict[str, Any] = {
            name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)
        }
        return replace(self, **arrays)

    def between(self, after: int, until: int) -> Self:
        start, stop = np.searchsorted(self.due, [after, until], side="right")
        return self[start:stop]


def hazard_shares(teacher: Teacher, shares: Array, examples: LabelledRows) -> Array:
    """Each example's bucket's share of its campaign's hazard. 0 if that has never closed."""
    campaigns = teacher.slots[: len(shares)]
    # The campaign's rare slot is the last, and stands for those that are not in use.
    rows = np.minimum(np.searchsorted(campaigns, examples.slots[:, 0]), len(campaigns) - 1)
    rows[campaigns[rows] != examples.slots[:, 0]] = len(campaigns) - 1
    return np.asarray(shares[rows, examples.bucket])


def training_batches_of(
    teacher: Teacher, traffic: ScoredRows, labelled: Mapping[str, LabelledRows]
) -> list[TrainingBatch]:
    """A copied head learns what its teacher gets wrong. Another learns to imitate its teacher."""
    batches = []
    for name, head in teacher.heads.items():
        # The labels of the baselines for delay are biased on purpose, and teach the net nothing.
        if name != P_CONVERSION or head.hazard_shares is not None:
            batches.append(_from_labels(teacher, name, labelled[name]))
        if not head.copied:
            scores = traffic.scores[:, teacher.order.index(name)]
            zeros = np.zeros_like(scores)
            target, weight = head.link.predict(scores), zeros + 1 - _LABEL_SHARE_UNCOPIED
            batches.append(
                TrainingBatch(name, head.link, traffic.due, traffic.slots, zeros, target, weight)
            )
    return [batch for batch in map(_finite, batches) if len(batch)]


def _from_labels(teacher: Teacher, name: str, examples: LabelledRows) -> TrainingBatch:
    link, log_share = teacher.heads[name].link, np.zeros_like(examples.score)
    if (shares := teacher.heads[name].hazard_shares) is not None:
        with np.errstate(divide="ignore"):
            log_share = np.log(hazard_shares(teacher, shares, examples))
    if teacher.heads[name].copied:
        positives = np.count_nonzero(examples.label)
        share = (
            _LABEL_SHARES.get(name, _LABEL_SHARE) * positives / (positives + _HALF_SHARE_POSITIVES)
        )
        target = share * examples.label + (1 - share) * link.predict(examples.score)
        offset, weight = examples.score, examples.weight
    else:
        offset, target, weight = log_share, examples.label, examples.weight * _LABEL_SHARE_UNCOPIED
    return TrainingBatch(
        name, link, examples.due, examples.slots, offset, target, weight, examples.label, log_share
    )


def _finite(batch: TrainingBatch) -> TrainingBatch:
    usable = np.isfinite(batch.offset) & np.isfinite(batch.target)
    if batch.log_share is not None:
        usable &= np.isfinite(batch.log_share)
    return batch if usable.all() else batch[usable]

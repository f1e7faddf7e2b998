"""Every model in a table of outcomes, judged on the same labels."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bidloop.report.outcomes import Rows, select
from bidloop.report.scorecard import Json, Score
from online_models.metrics import Z_95, log_losses


def paired(read: Callable[[], Iterator[Rows]], names: Sequence[str]) -> dict[str, Json]:
    """Each column's figures against the first's, on the rows that all of them predicted.

    One that predicted under half of the rows is left out, and takes none away.
    """
    count, covered = 0, np.zeros(len(names))
    for rows in read():
        count += len(rows["label"])
        covered += [np.count_nonzero(~np.isnan(rows[name])) for name in names]
    kept = [name for name, own in zip(names, covered, strict=True) if 2 * own >= max(count, 1)]
    if kept[:1] != list(names[:1]):
        return {}

    def shared() -> Iterator[Rows]:
        return (select(rows, ~np.isnan(sum(rows[name] for name in kept))) for rows in read())

    positives = [select(rows, rows["label"]) for rows in shared()]
    scores = {name: Score(np.concatenate([part[name] for part in positives])) for name in kept}
    for rows in shared():
        losses = {name: log_losses(rows["label"], rows[name]) for name in kept}
        for name, score in scores.items():
            score.add(rows["label"], rows[name], losses[name])
            score.excess.add(losses[name] - losses[kept[0]])
    return {name: _figures(score) for name, score in scores.items() if score.rows > 1}


def _figures(score: Score) -> Json:
    figures = score.result()
    del figures["against_online"]
    return figures | {
        "difference": score.excess.value,
        "margin": Z_95 * score.excess.standard_error,
    }

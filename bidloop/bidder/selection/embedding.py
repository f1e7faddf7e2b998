"""Ads as vectors, from which their predictions for a request can be estimated."""

import numpy as np

from bidloop.bidder.scoring.rows import Array

PROBES = 32
_RANK = 20  # two heads of eight factors, and some for what is not linear
_TINY = np.float32(1e-30)


class Embedding:
    """One output's table of ads by requests, as a mean for each ad and its main directions."""

    def __init__(self, table: Array, starts: Array) -> None:
        """`starts` are the positions at which the groups of ads begin."""
        self._mean = table.mean(axis=1)
        spread = table - self._mean[:, None]
        spread -= spread.mean(axis=0)
        sizes, directions = np.linalg.eigh(spread.T.astype(np.float64) @ spread)
        kept = directions[:, sizes > 1e-8 * max(sizes[-1], 1)][:, -_RANK:]
        vectors = np.column_stack([spread @ kept, np.ones(len(table))])  # last, the request's level
        self.probes = _most_telling(vectors)
        self._place = np.linalg.pinv(vectors[self.probes]).astype(np.float32)
        self._vectors = vectors.astype(np.float32)
        sizes = np.diff(starts, append=len(table))[:, None]
        centres = np.add.reduceat(vectors, starts) / sizes
        self._centres = np.ascontiguousarray(centres.T, np.float32)
        self._best_means = np.maximum.reduceat(self._mean, starts)

    def place(self, probed: Array) -> Array:
        """The request on which the probes gave these predictions."""
        place: Array = self._place @ (log_weights(probed) - self._mean[self.probes])
        return place

    def of_groups(self, place: Array) -> Array:
        """Roughly, the log prediction of each group's best ad."""
        estimates: Array = place @ self._centres + self._best_means
        return estimates

    def of_ads(self, place: Array, ads: Array) -> Array:
        estimates: Array = self._vectors.take(ads, axis=0) @ place + self._mean.take(ads)
        return estimates


def log_weights(weights: Array) -> Array:
    """Logarithms, of which that of 0 is merely very low."""
    logs: Array = np.log(np.maximum(weights, _TINY), dtype=np.float32)
    return logs


def _most_telling(vectors: Array) -> Array:
    """Ads that pin a request down best: each time, the one that those before explain least."""
    basis = np.linalg.qr(vectors)[0]
    unexplained, probes = basis.copy(), list[int]()
    for count in range(PROBES):
        if count % basis.shape[1] == 0:  # the directions are used up, so go round again
            unexplained = basis.copy()
            unexplained[probes] = 0
        lengths = np.einsum("ij,ij->i", unexplained, unexplained)
        probes.append(int(lengths.argmax()))
        direction = unexplained[probes[-1]] / np.sqrt(max(lengths.max(), 1e-30))
        unexplained -= np.outer(unexplained @ direction, direction)
    return np.array(probes)


def largest(values: Array, count: int) -> Array:
    """The positions of the largest values. A sample's threshold spares sorting most of them."""
    sample = values[::16]
    threshold = np.partition(sample, -count)[-count] if len(sample) > count else -np.inf
    above = np.flatnonzero(values >= threshold)
    return above[np.argpartition(values[above], -min(count, len(above)))[-count:]]

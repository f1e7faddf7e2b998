"""Whether counts fit given shares, by a test that holds however often one looks."""

import math
from collections.abc import Sequence


def rules_out(counts: Sequence[float], shares: Sequence[float], prior: float, alpha: float) -> bool:
    """Whether a Dirichlet mixture around the shares, worth `prior` events, explains the counts
    1 / alpha times as well as the shares do. True shares are ever ruled out with chance alpha.

    >>> [rules_out([5000 + more, 5000 - more], [0.5, 0.5], 1000, 0.001) for more in (50, 300)]
    [False, True]
    """
    evidence = math.lgamma(prior) - math.lgamma(prior + sum(counts))
    for count, share in zip(counts, shares, strict=True):
        evidence += math.lgamma(prior * share + count) - math.lgamma(prior * share)
        evidence -= count * math.log(share)
    return evidence >= -math.log(alpha)

"""Choosing users: by a rule, by predicted value, or by their likeness to a seed list."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bidloop.audiences.population import People, Population
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.record import TALLIES
from bidloop_contract.profiles.rules import Rule
from online_models.regression import Regression
from streams.columns import Columns

FEWEST_SEEDS = 20
_SAMPLE = 50_000
_VERTICALS_USED = 64
_PRIOR_ORDERS = 3.0
_VIEWS, _CLICKS, _CONVERSIONS, _SPEND, _DWELL = range(len(TALLIES))


@dataclass(frozen=True)
class Audience(Columns):
    """The best first."""

    users: Array
    scores: Array

    @classmethod
    def empty(cls) -> "Audience":
        return cls(np.empty(0, np.uint64), np.empty(0))


def by_rule(population: Population, rule: Rule) -> Audience:
    chosen = [people.users[people.reading.passes(rule)] for people in population]
    users = np.concatenate([Audience.empty().users, *chosen])
    return Audience(users, np.ones(len(users)))


def by_value(population: Population, size: int | float) -> Audience:
    """The score is the spend to expect over the longest horizon's memory, 1.44 half-lives.

    Orders are Poisson, at a rate that is Gamma around what a user's views, clicks and dwell
    suggest. So one lucky order counts for less than a habit. Without any values, it counts orders.
    """
    sample, count = _sample(population, lambda people: np.ones(len(people.users), np.bool_))
    orders, spend = _totals(sample)[:, [_CONVERSIONS, _SPEND]].T
    if not orders.any():
        raise InputError("No profile has a conversion, so no value can be predicted.")

    def signs(totals: Array) -> Array:
        return np.log1p(totals[:, [_VIEWS, _CLICKS, _DWELL]])

    usual = Regression(signs(_totals(sample)), orders, "poisson")
    means = usual.predict(signs(_totals(sample)))
    # A decayed count has half the variance of a Poisson count of the same mean.
    beyond_chance = np.square(orders - means).sum() - means.sum() / 2
    shape = float(np.clip(np.square(means).sum() / max(beyond_chance, 1e-9), 0.1, 100))
    basket = spend.sum() / orders.sum()

    def score(people: People) -> Array:
        totals = _totals(people)
        mean, own = usual.predict(signs(totals)), totals[:, _CONVERSIONS]
        rate = mean * (shape + 2 * own) / (shape + 2 * mean)
        own_basket = (totals[:, _SPEND] + _PRIOR_ORDERS * basket) / (own + _PRIOR_ORDERS)
        return np.asarray(rate * own_basket if basket > 0 else rate)

    return _best(population, score, _how_many(size, count))


def lookalikes(population: Population, seeds: Array, size: int | float) -> tuple[Audience, int]:
    """The users whom a logistic regression most takes for seeds, without the seeds themselves.

    Also returns how many of the seeds have a profile.
    """
    known, found = _sample(population, lambda people: np.isin(people.users, seeds))
    if found < FEWEST_SEEDS:
        raise InputError(
            f"{found} of the {len(seeds):,} seeds have a profile, and lookalikes need "
            f"{FEWEST_SEEDS}. Check that the ids are spelled as in the logs."
        )
    others, count = _sample(population, lambda people: ~np.isin(people.users, seeds))
    if not count:
        raise InputError("Every user is a seed, so there is nobody to add.")
    traits = _Traits(others)
    is_seed = np.arange(len(known.users) + len(others.users)) < len(known.users)
    likeness = Regression(np.vstack([traits.of(known), traits.of(others)]), is_seed, "logistic")

    def score(people: People) -> Array:
        return np.where(np.isin(people.users, seeds), -np.inf, likeness.predict(traits.of(people)))

    return _best(population, score, min(_how_many(size, count), count)), found


class _Traits:
    """How active a user is, what labels they have, and how far above the usual they click and buy
    in each of the commonest verticals."""

    def __init__(self, sample: People) -> None:
        self._verticals, self._labels = (
            [tag for tag, _ in Counter(tags[tags > 0].tolist()).most_common(_VERTICALS_USED)]
            for tags in (sample.records["verticals"], sample.records["labels"])
        )
        sums = self._by_vertical(sample).sum(axis=0)
        self._rates = sums[:, 1:3] / np.maximum(sums[:, :2], 1e-9)

    def of(self, people: People) -> Array:
        counts, count = self._by_vertical(people), len(people.users)
        surprise = np.log((counts[:, :, 1:3] + 1) / (counts[:, :, :2] * self._rates + 1))
        views = counts[:, :, _VIEWS]
        labels = (people.records["labels"][:, :, None] == self._labels).any(axis=1)
        totals = np.log1p(np.maximum(_totals(people), 0))
        shares = views / (views.sum(axis=1, keepdims=True) + 3)
        return np.hstack(
            [totals, surprise.reshape(count, 2 * len(self._verticals)), shares, labels]
        )

    def _by_vertical(self, people: People) -> Array:
        """[n, verticals, tallies] at the longest horizon, as of each user's last activity."""
        places = people.records["verticals"][:, None, :] == np.array(self._verticals)[:, None]
        return np.asarray(places.astype(np.float32) @ people.records["by_vertical"][:, :, -1])


def _totals(people: People) -> Array:
    """[n, tallies] at the longest horizon."""
    return people.reading.totals()[:, -1]


def _sample(population: Population, wanted: Callable[[People], Array]) -> tuple[People, int]:
    """Some of the wanted, and their number. The order of pseudonyms is as good as random."""
    users, records, count = [], [], 0
    for people in population:
        rows = np.flatnonzero(wanted(people))
        taken = rows[: max(_SAMPLE - count, 0)]
        users.append(people.users[taken])
        records.append(people.records[taken])
        count += len(rows)
    if not users:
        raise InputError("There are no profiles. Check that the events have a user, and consent.")
    return population.people(np.concatenate(users), np.concatenate(records)), count


def _how_many(size: int | float, count: int) -> int:
    return size if isinstance(size, int) else max(round(size * count), 1)


def _best(population: Population, score: Callable[[People], Array], count: int) -> Audience:
    parts = [Audience.empty()]

    def best() -> Audience:
        everyone = Audience.concat(parts)
        return everyone[np.argsort(-everyone.scores, kind="stable")[:count]]

    for people in population:
        parts.append(Audience(people.users, score(people)))
        if sum(map(len, parts)) > 2 * count:
            parts = [best()]
    return best()

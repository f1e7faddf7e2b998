"""What the bidders of a market go by: bidloop's own loop, and those to compare it with.

A market has so few ads and contexts that a version's scores for all of them fit in one table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from agents.joiner.stage import Joiner
from agents.learner.stage import Learner
from agents.plan import Plan
from agents.publisher.stage import Publisher
from agents.recorder.serving import SERVES_AFTER
from agents.settings.features import FeatureSettings
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scorer, Scores
from bidloop.simulator.auctions.market import CONTEXT, FEATURES, ORDER_VALUE, OUTPUTS, Market
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import Goals
from bidloop_contract.config.join import JoinSettings
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.models.manifest import Version
from bidloop_contract.models.outputs import EXPECTED_VALUE, expected_value
from bidloop_contract.store import Store
from streams.frames import LogSlice


class Forecast:
    """Scores like a `Model`. Until it has learned better, every ad is average everywhere."""

    def __init__(self, market: Market) -> None:
        self.market, self.version = market, 0
        self._ads = {ad["creative"]: at for at, ad in enumerate(market.ads)}
        self._contexts = {tuple(own.values()): at for at, own in enumerate(market.contexts)}
        usual = market.settings.click_rate, market.settings.conversion_rate, ORDER_VALUE
        rates = np.multiply.outer(usual, np.ones((len(market.contexts), len(market.ads))))
        if market.app is not None:
            payers = np.array(
                [market.settings.payers if c.goal == "purchase" else 1 for c in market.campaigns]
            )
            rates[1], rates[2] = rates[1] * payers[market.owners], rates[2] / payers[market.owners]
            rates = np.array([*rates, 0 * rates[0]])
        self.believe(rates)

    def believe(self, rates: Array) -> None:
        """From now on, go by these [outputs, contexts, ads]."""
        self.rates, self.version = rates, self.version + 1
        outputs = dict(zip(OUTPUTS, rates, strict=False))
        self._names = *outputs, EXPECTED_VALUE
        self._table = np.stack([*rates, expected_value(outputs)], axis=1)

    def hear(self, hour: int, logs: LogSlice) -> None:
        """Take in the logs of the hour that has just ended."""

    def score(self, rows: Sequence[Row], *, shared: Row | None = None) -> Scores:
        context = self._contexts[tuple(map((shared or {}).__getitem__, CONTEXT))]
        found = self._table[context].take([self._ads[row["creative"]] for row in rows], axis=1)
        return Scores(self.version, dict(zip(self._names, found, strict=True)))


class Oracle(Forecast):
    """Knows the true rates. It has to learn the prices like anyone, and is blind to `faults`."""

    def __init__(self, market: Market) -> None:
        super().__init__(market)
        self.believe(market.outputs(market.rates(0, healthy=True)))

    def hear(self, hour: int, logs: LogSlice) -> None:
        if logs.progress < 1:
            self.believe(self.market.outputs(self.market.rates(hour + 1, healthy=True)))


class Loop(Forecast):
    """The real joiner, learner and publisher, and each version in ONNX Runtime."""

    def __init__(
        self, market: Market, store: Store, crosses: bool, views: bool = True, **tables: Any
    ) -> None:
        super().__init__(market)
        join = JoinSettings(conversion_window=f"{market.settings.conversion_days}d")
        features = FeatureSettings(
            size=4096,
            calendar=False,
            hierarchy=(("creative", "campaign", "advertiser"),),
            crosses=tuple(("campaign", name) for name in CONTEXT if crosses),
        )
        tables["goals"] = Goals.of(join, market.goals(views=views), market.campaigns)
        plan = Plan.of(tuple(Kind), FeatureNames(FEATURES), join=join, features=features, **tables)
        self._joiner = Joiner(plan.joining, store)
        self._learner, self._publisher = Learner(plan, 1), Publisher(plan)
        self._coming: list[tuple[int, Version]] = []
        self._unread: list[LogSlice] = []
        self._tensors: dict[str, Array] = {}

    def hear(self, hour: int, logs: LogSlice) -> None:
        self._unread.append(logs)
        if hour % 2 == 0:  # each call has a fixed cost, and versions come less often than this
            return
        frames = {kind: pl.concat([piece.frames[kind] for piece in self._unread]) for kind in Kind}
        self._unread = []
        self._learner.push(self._joiner.take(LogSlice(frames, logs.until)))
        for step in self._learner.advance():
            if step.snapshot and (version := self._publisher.consider(step.snapshot).version):
                self._coming.append((self._learner.clock + SERVES_AFTER, version))
        if arrived := [version for at, version in self._coming if at <= (logs.until or 0)]:
            del self._coming[: len(arrived)]
            self._serve(Scorer(arrived[-1]))

    def _serve(self, scorer: Scorer) -> None:
        if not self._tensors:
            rows = [context | ad for context in self.market.contexts for ad in self.market.ads]
            self._tensors = scorer.encoder.encode(rows)
        found, rates = scorer.run(self._tensors).outputs, self.rates.copy()
        for table, head in zip(rates, OUTPUTS, strict=False):
            if head in found:
                table[:] = found[head].reshape(table.shape)
        self.believe(self._adjusted(rates))

    def _adjusted(self, rates: Array) -> Array:
        return rates


class ClickRate(Loop):
    """The same click model. Every click of a campaign is worth what its average click is."""

    def _adjusted(self, rates: Array) -> Array:
        for campaign in range(len(self.market.campaigns)):
            own = rates[:, :, self.market.owners == campaign]
            clicks, orders, revenue = own.cumprod(axis=0).sum(axis=(1, 2))
            means = np.array([orders / clicks, revenue / orders])
            rates[1:, :, self.market.owners == campaign] = means[:, None, None]
        return rates

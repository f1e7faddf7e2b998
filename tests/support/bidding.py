"""Bidders on a model whose predictions a test sets."""

import numpy as np

from bidloop.bidder import Bidder, Campaign, MemoryLedger, Request, Route, Scores

DAY = 86_400
NOON = 100 * DAY + DAY // 2


class Rates:
    """A model that reads its predictions off each row, or off its creative's name."""

    def __init__(self, version=1, outputs=("p_click", "p_conversion", "value"), **by_creative):
        self.version, self.outputs, self.by_creative = version, outputs, by_creative

    def score(self, rows, *, shared=None):
        usual = {"p_click": 0.1, "p_conversion": 0.1, "value": 50}
        rows = [usual | (shared or {}) | row for row in rows]
        found = {name: np.array([float(row[name]) for row in rows]) for name in self.outputs}
        found[self.outputs[0]] *= [self.by_creative.get(row.get("creative"), 1) for row in rows]
        return Scores(self.version, found | {"expected_value": np.prod([*found.values()], axis=0)})


def campaign(name="shoes", **settings):
    goal = {} if "target_roas" in settings else {"target_cpa": 10}
    return Campaign(name=name, **{"daily_budget": 1e6, **goal, **settings})


def bidder_of(*campaigns, model=None, ledger=None, **options):
    return Bidder(model or Rates(), campaigns or [campaign()], ledger or MemoryLedger(), **options)


def ask(bidder, number=0, user=None, at=NOON, routes=None, options=None, **features):
    request = Request(str(number), features, user, routes or [Route()], at)
    return bidder.decide(request, **(options or {}))

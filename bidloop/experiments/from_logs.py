"""The report on a config's experiment: what each cell's ads caused, and what that cost."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

import polars as pl

from bidloop.experiments.findings import Findings, Json, lift_of, thin_data_warning
from bidloop.experiments.population import MEASURES, Population
from bidloop.experiments.qini import FEWEST_USERS, uplift_of
from bidloop.experiments.sequential import ALPHA, Cells, Contrast
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import feature_column
from bidloop_contract.models.experiment import Cell
from bidloop_contract.models.uplift import Uplift
from online_models.uplift import UpliftLearner
from streams.files.files import listed


def report_logs(people: Population, baseline: str | None = None, alpha: float = ALPHA) -> Findings:
    """`baseline` is the cell that other bidding cells are set against. By default, the first."""
    settings, outcome = people.settings, people.outcome
    bidding = [cell for cell in settings.cells if not cell.holdout]
    holdout = next((cell.name for cell in settings.cells if cell.holdout), None)
    names = [cell.name for cell in settings.cells]
    if baseline is not None and baseline not in names:
        raise InputError(
            f'There is no cell "{baseline}". Set --control to one of: {listed(names)}.'
        )
    baseline = bidding[0].name if baseline in (None, holdout) else baseline
    assert baseline is not None
    control, cells = holdout or baseline, Cells(people.moments(), MEASURES, "before")
    money = _Money(cells, holdout, people.arrived, alpha)
    found = {}
    for name in sorted(names, key=lambda name: name != control):
        own = people.users.filter(cell=name)
        found[name] = lift_of(cells, name, control, outcome, alpha) | {"seen": len(own)}
        found[name] |= {key: own[key].sum() for key in MEASURES if key != "before"}
        found[name] |= {"bids": own["bids"].sum() if settings.bids else None}
        found[name] |= money.of(name, outcome)
        if holdout and name not in (holdout, baseline):
            found[name]["versus"] = money.versus(name, baseline, outcome, len(bidding) - 1)
    more: Json = {
        "arrived": people.arrived,
        "variance_removed": cells.variance_removed(outcome),
        "effects": list(_effects(cells, bidding, outcome, alpha)),
        "uplift": None,
    }
    if holdout and settings.bids and (settings.features or settings.numeric):
        users, treated = _randomised(people)
        fields, outcomes = (settings.features, settings.numeric), users["\0outcome"].to_numpy()
        more["uplift"] = uplift_of(users, *fields, treated, outcomes, alpha)
    doubts = [thin_data_warning(people.users[outcome].to_numpy(), outcome)]
    if not holdout:
        doubts.append("There is no holdout, so cells can be compared but iRPM is unknown.")
    warnings = list(dict.fromkeys([*people.warnings, *filter(None, doubts)]))
    return Findings(settings.name, control, outcome, alpha, found, warnings, more)


def learn_uplift(people: Population) -> Uplift:
    settings = people.settings
    if not (settings.bids and any(cell.holdout for cell in settings.cells)):
        raise InputError("Uplift needs a cell with holdout = true, and bids under [experiment].")
    users, treated = _randomised(people)
    credited = users["\0credited"].to_numpy()
    if min(treated.sum(), (~treated).sum(), FEWEST_USERS) < FEWEST_USERS or not credited.any():
        raise InputError(
            f"Uplift needs {FEWEST_USERS} users in the holdout and as many outside it, and "
            "conversions that are attributed to ads. Let the experiment run for longer."
        )
    learner = UpliftLearner(settings.features, settings.numeric)
    for start in range(0, len(users), 100_000):
        rows = slice(start, start + 100_000)
        columns = {
            name: users[name][rows].to_list() for name in (*settings.features, *settings.numeric)
        }
        learner.learn_many(columns, treated[rows], users["\0outcome"][rows], credited[rows])
    return learner.model()


def _randomised(people: Population) -> tuple[pl.DataFrame, Any]:
    """The holdout, and the cells that bid without uplift: the others skip whom it doubts."""
    settings, outcome = people.settings, people.outcome
    bidding = [cell for cell in settings.cells if not cell.holdout]
    treated = [c.name for c in bidding if c.value == "attributed"] or [c.name for c in bidding]
    holdout = [cell.name for cell in settings.cells if cell.holdout]
    users = people.users.filter(pl.col("cell").is_in(treated + holdout))
    columns = {n: users[feature_column(n)] for n in (*settings.features, *settings.numeric)}
    columns |= {"\0outcome": users[outcome], "\0credited": users[f"credited_{outcome}"]}
    return pl.DataFrame(columns), users["cell"].is_in(treated).to_numpy()


class _Money:
    """Pending conversions scale the lift, not the revenue: what would have been bought anyway
    is as late in the holdout, and a lift of nothing stays nothing."""

    def __init__(self, cells: Cells, holdout: str | None, arrived: float, alpha: float) -> None:
        self._cells, self._holdout, self._arrived, self._alpha = cells, holdout, arrived, alpha

    def of(self, name: str, outcome: str) -> Json:
        def credited(measure: str) -> Json | None:
            return self._figure(self._per(name, self._cells.mean(name, measure), "spend"), measure)

        def caused(measure: str, per: str, scale: float = 1.0) -> Json | None:
            return self._figure(self._caused(name, measure, per), measure, scale)

        valued = outcome == "revenue"
        return {
            "irpm": caused("revenue", "impressions", 1000) if valued else None,
            "roas": caused("revenue", "spend") if valued else None,
            "cpa": _inverted(caused("conversions", "spend")),
            "attributed_roas": credited("credited_revenue") if valued else None,
            "attributed_cpa": _inverted(credited("credited_conversions")),
        }

    def versus(self, name: str, baseline: str, outcome: str, rivals: int) -> Json:
        """Differences from the baseline, in which the holdout's own chance mostly cancels."""
        contrasts = {"lift": (self._cells.lift(name, baseline, outcome), 1.0)}
        for key, per, scale in (("irpm", "impressions", 1000.0), ("roas", "spend", 1.0)):
            ours, theirs = (self._caused(each, outcome, per) for each in (name, baseline))
            if ours and theirs and outcome == "revenue":
                contrasts[key] = ours - theirs, scale
        found: Json = {"cell": baseline}
        for key, (contrast, scale) in contrasts.items():
            estimate = self._cells.estimate(contrast, outcome)
            verdict = estimate.verdict(self._alpha / rivals)
            found[key] = estimate.figure(self._alpha, scale) | {"verdict": verdict}
        return found

    def _caused(self, name: str, measure: str, per: str) -> Contrast | None:
        if self._holdout in (None, name):
            return None
        return self._per(name, self._cells.lift(name, self._holdout or "", measure), per)

    def _per(self, name: str, amount: Contrast, per: str) -> Contrast | None:
        below = self._cells.mean(name, per)
        return amount / below * (1 / self._arrived) if below.value > 0 else None

    def _figure(self, contrast: Contrast | None, measure: str, scale: float = 1.0) -> Json | None:
        if contrast is None:
            return None
        return self._cells.estimate(contrast, measure).figure(self._alpha, scale)


def _inverted(per_spend: Json | None) -> Json | None:
    """A cost per conversion. It has no end, which is null, where there may be none."""
    if per_spend is None:
        return None
    pairs = ("value", "value"), ("low", "high"), ("high", "low")
    return {key: 1 / per_spend[of] if per_spend[of] > 0 else None for key, of in pairs}


def _effects(cells: Cells, bidding: Sequence[Cell], outcome: str, alpha: float) -> Iterator[Json]:
    """Each version against the first, averaged over the policies that both ran, and vice versa."""
    factors: dict[str, Callable[[Cell], str]] = {
        "version": lambda cell: str(cell.version or "current"),
        "policy": lambda cell: cell.bidding,
    }
    found = []
    for (factor, level), other in zip(factors.items(), reversed(factors.values()), strict=True):
        first, *rest = dict.fromkeys(map(level, bidding))
        for each in rest:
            pairs = [
                cells.lift(a.name, b.name, outcome)
                for a in bidding
                for b in bidding
                if (level(a), level(b)) == (each, first) and other(a) == other(b)
            ]
            if pairs:
                estimate = cells.estimate(reduce(add, pairs) * (1 / len(pairs)), outcome)
                found.append(({"factor": factor, "level": each, "against": first}, estimate))
    for names, estimate in found:
        yield names | estimate.figure(alpha) | {"verdict": estimate.verdict(alpha / len(found))}

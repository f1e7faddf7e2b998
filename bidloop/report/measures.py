"""Every figure in the report, from two passes over the table of outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agents.recorder.stage import IMPRESSIONS
from bidloop.report.delays import Delays
from bidloop.report.earnings import Earned, Ranking, Revenue
from bidloop.report.outcomes import Outcomes, Rows, Selection, select
from bidloop.report.same_spend import same_spend
from bidloop.report.scorecard import INCUMBENT, ONLINE, Json, Positives, Scorecard, describe
from bidloop_contract.durations import parse_duration
from bidloop_contract.models.outputs import P_CONVERSION, VALUE, of_goal
from online_models.metrics import Calibration

METRICS_FORMAT = 1
_LABELS = "scored_at", "bucket", "converted", "settled", "p_by_now"
_FAIR_SHARE = 0.2
"""An edge is judged once this share of its closed clicks is settled."""


def measure(selection: Selection, summary: Mapping[str, Any]) -> Json:
    """The `metrics` of summary.json. A part that the logs cannot give is None.

    `conversion` covers every click at the longest closed edge. `settled` leaves out the clicks
    that were scored before the model could know that edge, and `ranking` covers the same time.
    These are of the first goal. `goals` has the same for each further head.
    """
    first, *others = summary["goals"] or [{"name": ""}]
    names = [f"{model}{kind}" for model in ("", "served_") for kind in (P_CONVERSION, VALUE)]
    aliases = {name: of_goal(name, first["name"]) for name in names}
    impressions = Outcomes(selection, IMPRESSIONS, aliases=aliases)
    metrics: Json = {"format": METRICS_FORMAT}
    metrics |= dict.fromkeys(["click", "conversion", "settled", "delay", "ranking", "same_spend"])
    ranking, span = None, (0, 0)
    if (buckets := buckets_of(selection, summary)).has("bucket"):
        conversions = _Conversions(buckets, summary, with_clicks=impressions.has("p_click"))
        metrics |= conversions.measure()
        ranking, span = conversions.ranking, conversions.ranked_span
        metrics["same_spend"] = conversions.same_spend(impressions)
    metrics["goals"] = [_measure_goal(buckets_of(selection, g), {**summary, **g}) for g in others]
    if impressions.has("p_click"):
        metrics["click"] = _measure_clicks(impressions, summary["timed"], ranking, span)
    return metrics | {"ranking": ranking and ranking.result()}


def buckets_of(selection: Selection, goal: Mapping[str, Any]) -> Outcomes:
    return Outcomes(selection, goal["outcomes"], [*map(parse_duration, goal["edges"])])


def _measure_goal(buckets: Outcomes, goal: Mapping[str, Any]) -> Json:
    found: Json = dict.fromkeys(["conversion", "settled", "delay", "views"])
    if not buckets.has("bucket"):
        return found
    if goal["of_views"]:
        return found | {"views": _measure_views(buckets, len(goal["edges"]) - 1)}
    return found | _Conversions(buckets, goal, with_clicks=False).measure()


def _measure_views(views: Outcomes, last: int) -> Json | None:
    """All view-throughs of the settled impressions, against what the sampled ones predict."""
    first, end = 2**63 - 1, -(2**63)
    for rows in views.read(["scored_at", "bucket", "settled"]):
        times = rows["scored_at"][rows["settled"] & (rows["bucket"] == last)]
        first, end = int(times.min(initial=first)), int(times.max(initial=end))
    sums, columns = np.zeros((2, 3)), ["p_conversion", "served_p_conversion"]
    for rows in views.read(["scored_at", "bucket", "converted_now", "stands_for", *columns]):
        for own, column in zip(sums, columns, strict=True):
            known = (
                ~np.isnan(rows[column]) & (first <= rows["scored_at"]) & (rows["scored_at"] <= end)
            )
            weights = (rows["stands_for"] * (rows["bucket"] == last))[known].astype(np.float64)
            own += weights.sum(), weights @ rows[column][known], rows["converted_now"][known].sum()
    (count, predicted, actual), (_, served, came) = sums.tolist()
    if not count:
        return None
    found = describe(Calibration(int(count), predicted, int(actual)))
    return found | {"served_ratio": served / came if came else None}


def models_of(outcomes: Outcomes, head: str) -> dict[str, str]:
    """The column of each model that predicted this head."""
    prefixes = (
        name.removesuffix(f"_{head}") for name in outcomes.columns if name.endswith(f"_{head}")
    )
    others = {model: f"{model}_{head}" for model in prefixes}
    return {ONLINE: head} | {model: name for model, name in others.items() if outcomes.has(name)}


def _measure_clicks(
    impressions: Outcomes, timed: bool, ranking: Ranking | None, span: tuple[int, int]
) -> Json | None:
    models = models_of(impressions, "p_click")

    def read(*columns: str) -> Iterator[Rows]:
        for rows in impressions.read(list({"scored_at", "clicked", *models.values(), *columns})):
            yield rows | {"label": rows["clicked"]} | {m: rows[name] for m, name in models.items()}

    positives = Positives(list(models))
    for rows in read():
        positives.add(rows)
    if not positives.rows:
        return None
    scorecard = Scorecard(positives, timed)
    for rows in read("campaign", *(ranking.columns if ranking else ())):
        scorecard.add(rows)
        if ranking:
            inside = (span[0] <= rows["scored_at"]) & (rows["scored_at"] <= span[1])
            ranking.add_traffic(select({name: rows[name] for name in ranking.columns}, inside))
    return scorecard.result(list(impressions.campaigns))


class _Conversions:
    def __init__(self, buckets: Outcomes, summary: Mapping[str, Any], with_clicks: bool) -> None:
        self._buckets, self._timed, self._with_clicks = buckets, summary["timed"], with_clicks
        self._edges: Sequence[str] = summary["edges"]
        self._last = len(self._edges) - 1
        self._delays = Delays(len(self._edges))
        self._models = models_of(buckets, "p_conversion")
        self.ranking: Ranking | None = None
        self.ranked_span = 0, 0
        self._ranked: dict[str, tuple[int, bool]] = {}

    def measure(self) -> Json:
        for rows in self._buckets.read([*_LABELS, "campaign", "converted_now", "p_conversion"]):
            self._delays.add(rows | {"p_by_now": self._p_by_now(rows)})
        closed, settled = self._delays.closed, self._delays.settled[0]
        views = {"conversion": (int(np.flatnonzero(closed)[-1]), False)}
        if len(fair := np.flatnonzero((settled > 0) & (settled >= _FAIR_SHARE * closed))):
            views["settled"] = int(fair[-1]), True
        delay = self._delays.result(self._edges, list(self._buckets.campaigns))
        return self._score(views) | {"delay": delay if self._timed else None}

    def same_spend(self, impressions: Outcomes) -> Json | None:
        """Over the time that is judged. A present model without a click rate is lent ours."""
        clicks = models_of(impressions, "p_click") if self._with_clicks else {}
        if not self._ranked or INCUMBENT not in clicks | self._models:
            return None
        factors = {
            model: [*filter(None, [clicks.get(model, clicks.get(ONLINE)), self._models.get(model)])]
            for model in (ONLINE, "served", INCUMBENT)
            if model in clicks | self._models
        }
        columns = ["price", *{name for own in factors.values() for name in own}]
        (first, last), ((edge, _),) = self.ranked_span, self._ranked.values()
        earned = "revenue" if edge == self._last else "first_value"

        def judged() -> Iterator[Rows]:
            return (rows for _, rows in self._read(self._ranked, earned, *columns))

        def shown() -> Iterator[Rows]:
            for rows in impressions.read(["scored_at", *columns]):
                yield select(rows, (first <= rows["scored_at"]) & (rows["scored_at"] <= last))

        converted = (select(rows | {"earned": rows[earned]}, rows["label"]) for rows in judged())
        found = same_spend(factors, shown if self._with_clicks else judged, converted)
        return found and found | {"edge": self._edges[edge], "earned": earned}

    def _score(self, views: dict[str, tuple[int, bool]]) -> Json:
        positives = {
            name: Positives(list(self._models) if edge == self._last else [ONLINE])
            for name, (edge, _) in views.items()
        }
        for name, rows in self._read(views):
            positives[name].add(rows)
        views = {name: view for name, view in views.items() if positives[name].rows}
        if not views:
            return {}
        scorecards = {name: Scorecard(positives[name], self._timed) for name in views}
        revenues = {name: Revenue() for name, (edge, _) in views.items() if edge == self._last}
        ranked = list(views)[-1]
        self.ranking = Ranking(self._earned(views[ranked][0]), self._with_clicks)
        self._ranked = {ranked: views[ranked]}
        self.ranked_span = positives[ranked].first, positives[ranked].last
        for name, rows in self._read(
            views, "campaign", "p_click", "value", "first_value", "revenue"
        ):
            scorecards[name].add(rows)
            if name in revenues:
                revenues[name].add(rows)
            if name == ranked:
                self.ranking.add_clicks(rows)
                if not self._with_clicks:
                    self.ranking.add_traffic(rows)
        return {
            name: {"edge": self._edges[edge], "whole_window": edge == self._last}
            | scorecards[name].result(list(self._buckets.campaigns))
            | {"revenue": revenues[name].result() if name in revenues else None}
            for name, (edge, _) in views.items()
        }

    def _read(self, views: dict[str, tuple[int, bool]], *more: str) -> Iterator[tuple[str, Rows]]:
        """Each view's rows. A view is an edge, and whether only settled clicks count."""
        columns = {*_LABELS, *self._models.values(), *more}
        for batch in self._buckets.read(list(columns)):
            for name, (edge, only_settled) in views.items():
                keep = batch["bucket"] == edge
                if only_settled:
                    keep &= batch["settled"]
                if keep.any():
                    rows = select(batch, keep)
                    rows = rows | {model: rows[column] for model, column in self._models.items()}
                    labelled = {"label": rows["converted"], ONLINE: self._p_by_now(rows)}
                    yield name, rows | labelled

    def _p_by_now(self, rows: Rows) -> Any:
        return np.where(rows["bucket"] == self._last, rows["p_conversion"], rows["p_by_now"])

    def _earned(self, edge: int) -> Earned:
        if self._buckets.has("value") and self._buckets.has("first_value"):
            return "revenue" if edge == self._last else "first_value"
        return "conversions"

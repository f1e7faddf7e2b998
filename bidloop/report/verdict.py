"""The report's first words: what the metrics say, and how sure they are."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agents.joiner.goals import VIEW_THROUGH
from bidloop.report import figures
from bidloop.report.goals import GoalPart, capitalised, goal_parts
from bidloop.report.plots import EARNED
from bidloop.report.scorecard import Json
from bidloop_contract.durations import parse_duration

Tone = Literal["good", "unsure", "bad", "note"]

_OPENINGS: dict[Tone, str] = {"bad": "Look before you bid", "unsure": "Not sure yet"}
_CLOSE = 0.10
"""Calibration is good if its whole interval is this close to 1."""
_OFF = 0.05
"""It is bad if its whole interval is further from 1 than this."""
_MUCH_AT_STAKE = 0.1
"""Groups that are off make the verdict bad once they hold this share of the positives."""
_MISSED_FOR_SURE = 10
_WINDOWS_TO_TEST = 16 / 7
"""One to warm up, one to close, and enough between them for a fifth of the clicks to settle."""
_MANY_DROPPED, _TOO_MANY_DROPPED = 0.05, 0.15
_UNUSED = {
    "invalid": "invalid: rejected.csv says why",
    "future": "dated in the future",
    "unmatched": "unmatched: the parent is missing, late or closed, as bidloop check shows",
    "outside_window": "outside their window: check the clocks, and the window under [join]",
}
_ENOUGH_POSITIVES = 100
CROWDED = 0.1
"""The collision rate from which a field is pointed out."""
TOP_SHARE = 0.2
"""The share of the traffic at which rankings are compared."""


@dataclass(frozen=True)
class Finding:
    tone: Tone
    claim: str
    evidence: str = ""


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    findings: list[Finding]


def judge(summary: Mapping[str, Any]) -> Verdict:
    metrics = summary["metrics"]
    predictions = list(_on_predictions(summary))
    findings = [
        *predictions,
        *_on_spend(metrics.get("same_spend")),
        *_on_ranking(metrics["ranking"]),
    ]
    findings += [] if summary.get("campaign") else [*_on_challengers(summary), *_on_logs(summary)]
    if not predictions:
        return Verdict(
            "unsure", "Nothing to judge: no label closed before the logs ended.", findings
        )
    for tone, opening in _OPENINGS.items():
        if claim := next((finding.claim for finding in findings if finding.tone == tone), None):
            return Verdict(tone, f"{opening}: {claim[0].lower()}{claim[1:]}", findings)
    return Verdict("good", "The predictions held up on these logs.", findings)


def _on_predictions(summary: Mapping[str, Any]) -> Iterator[Finding]:
    metrics = summary["metrics"]
    if clicks := metrics["click"]:
        yield from _on_head(clicks, "click", "Clicks")
    for goal in goal_parts(summary):
        yield from _on_goal(goal, summary["timed"])
    for goal in goal_parts(summary, of_views=True):
        if views := goal.metrics["views"]:
            yield _on_calibration(views, f"View-through {goal.noun}s", "are")


def _on_goal(goal: GoalPart, timed: bool) -> Iterator[Finding]:
    if not (conversions := goal.judged):
        if goal.name:
            yield Finding("unsure", f"No window of the {goal.noun}s closed before the logs ended.")
        return
    nouns = capitalised(f"{goal.noun}s")
    if not goal.metrics["settled"]:
        yield Finding(
            "unsure",
            f"The logs are too short to judge {goal.noun}s.",
            f"Every {goal.parent} that closed was scored before the model had seen "
            f"{conversions['edge']} go by.",
        )
        return
    subject = f"{nouns} within {conversions['edge']}" if timed else nouns
    yield from _on_head(conversions, goal.noun, subject)
    if revenue := conversions["revenue"]:
        yield _on_revenue(revenue, goal)
    if not conversions["whole_window"]:
        window = goal.edges[-1]
        yield Finding(
            "unsure",
            f"{nouns} later than {conversions['edge']} are untested.",
            f"Testing the whole {window} window takes about "
            f"{figures.span(_WINDOWS_TO_TEST * parse_duration(window))} of logs.",
        )


def _on_revenue(revenue: Json, goal: GoalPart) -> Finding:
    subject = f"Revenue of “{goal.name}”" if goal.name else "Revenue"
    found = _on_calibration(revenue, subject, "is")
    if goal.has_views and found.tone == "bad" and (revenue["ratio"] or 1) < 1:
        why = (
            "A value is the mean over clicks and views, and those who came by a view may pay less."
        )
        claim = f"{subject} is above its prediction after clicks."
        return Finding("unsure", claim, f"{found.evidence} {why}")
    return found


def _on_head(head: Json, noun: str, subject: str) -> Iterator[Finding]:
    yield _on_calibration(head, subject, "are")
    if head["actual"] >= _ENOUGH_POSITIVES and head["log_loss"] >= head["constant_log_loss"]:
        yield Finding(
            "bad",
            f"The {noun} model is no better than the average rate.",
            f"Log loss {figures.digits(head['log_loss'])} against "
            f"{figures.digits(head['constant_log_loss'])}.",
        )
    if paired := head.get("incumbent", {}).get("against_online"):
        yield _on_incumbent(head["incumbent"], paired, noun)
    if off := head["campaigns"]["off"]:
        yield Finding(
            _tone_of_misses([each for each in head["campaigns"]["listed"] if each["off"]], head),
            f"{capitalised(noun)}s are off in {off:,} of "
            f"{figures.counted(head['campaigns']['count'], 'campaign')}.",
            "By more than 10%, and by more than chance explains.",
        )
    yield from _on_deciles(head, noun)
    if served := head.get("served"):
        yield from _on_served(served, noun)


def _on_served(served: Json, noun: str) -> Iterator[Finding]:
    """Bidders hold the published versions, so a fault of theirs alone is a fault too."""
    calibration = _on_calibration(served, f"In published versions, {noun}s", "are")
    if calibration.tone == "bad":
        yield calibration
    paired = served.get("against_online") if served["actual"] else None
    if paired and paired["difference"] - paired["margin"] > 0.01 * paired["online_log_loss"]:
        excess = figures.percent(paired["difference"] / paired["online_log_loss"])
        yield Finding(
            "bad",
            f"Published versions predict {noun}s worse than the online model.",
            f"Their log loss is {excess} higher. Try a shorter [publish] every.",
        )


def _on_calibration(tally: Json, subject: str, verb: str) -> Finding:
    evidence = _evidence(tally)
    if tally["ratio"] is None:
        if tally["predicted"] > _MISSED_FOR_SURE:
            return Finding("bad", f"{subject} {verb} predicted, but none came.", evidence)
        return Finding("unsure", f"There are no {subject.lower()} to judge by.", evidence)
    low, high = tally["ratio_interval"]
    if low > 1 + _OFF or high < 1 - _OFF:
        side = "over" if low > 1 else "under"
        miss = figures.percent(abs(tally["ratio"] - 1))
        return Finding("bad", f"{subject} {verb} {side}-predicted by {miss}.", evidence)
    reach = max(high - 1, 1 - low)
    bound = f"{max(math.ceil(100 * reach), 1):,}%"
    if reach <= _CLOSE:
        return Finding("good", f"{subject} {verb} calibrated to within {bound}.", evidence)
    return Finding("unsure", f"{subject} may be off by up to {bound}.", evidence)


def _on_deciles(head: Json, noun: str) -> Iterator[Finding]:
    """Totals can be right while the highest bids, which win the most, are wrong."""
    deciles = head["deciles"]
    off = [each for each in deciles if each["off"]]
    if not off or len(deciles) == 1:
        return
    worst = max(off, key=lambda each: abs(each["predicted"] - each["actual"]))
    which = "highest" if worst is deciles[-1] else "lowest" if worst is deciles[0] else "middling"
    side = "high" if worst["predicted"] > worst["actual"] else "low"
    yield Finding(
        _tone_of_misses(off, head),
        f"The {which} {noun} predictions are too {side}.",
        f"{_evidence(worst)} Deciles that are off: {len(off)} of {len(deciles)}.",
    )


def _tone_of_misses(groups: list[Json], head: Json) -> Tone:
    at_stake = sum(max(each["actual"], each["predicted"]) for each in groups)
    return "bad" if at_stake > _MUCH_AT_STAKE * head["actual"] else "note"


def _evidence(tally: Json) -> str:
    predicted, actual = figures.count(tally["predicted"]), figures.count(tally["actual"])
    if tally["ratio"] is None:
        return f"{predicted} predicted, {actual} actual."
    ratio, interval = figures.ratio(tally["ratio"]), figures.interval(tally["ratio_interval"])
    return f"{predicted} predicted, {actual} actual (ratio {ratio}, interval {interval})."


def _on_incumbent(incumbent: Json, paired: Json, noun: str) -> Finding:
    gain, margin = (paired[key] / incumbent["log_loss"] for key in ("difference", "margin"))
    side = "lower" if gain > 0 else "higher"
    evidence = (
        f"bidloop’s log loss is {figures.percent(abs(gain))} {side} "
        f"(± {figures.percent(margin)}) on the same {figures.counted(incumbent['rows'], 'row')}."
    )
    if abs(gain) <= margin:
        return Finding("note", f"bidloop and your present model are level on {noun}s.", evidence)
    if gain > 0:
        return Finding(
            "good", f"bidloop predicts {noun}s better than your present model.", evidence
        )
    return Finding("bad", f"Your present model predicts {noun}s better.", evidence)


def _on_spend(found: Json | None) -> Iterator[Finding]:
    if not found:
        return
    models = next(budget for budget in found["budgets"] if budget["share"] == 0.5)["models"]
    own = models.get("served", models["online"])["conversions"]
    if own["gain"] is not None:
        side = "more" if own["gain"] > 0 else "fewer"
        bought = f"{figures.percent(abs(own['gain']))} {side} conversions than"
        if abs(own["gain"]) <= own["margin"]:
            bought = "about as many conversions as"
        yield Finding(
            "note",
            f"For half of the spend, bidloop would have bought {bought} your present model.",
            f"The difference is {figures.percent(own['gain'], True)} ± "
            f"{figures.percent(own['margin'])}, and only among the auctions that you won.",
        )


def _on_challengers(summary: Mapping[str, Any]) -> Iterator[Finding]:
    for name, own in summary.get("challengers", {}).items():
        if own["verdict"] == "better":
            yield Finding("note", f"The challenger “{name}” predicts better than the model.")


def _on_ranking(ranking: Json | None) -> Iterator[Finding]:
    if not ranking or ranking["conversions"] < _ENOUGH_POSITIVES:
        return
    top = ranking["shares"].index(TOP_SHARE)
    by_clicks = ranking.get("click_rate")
    yield Finding(
        "note",
        f"The best fifth by expected value holds {figures.percent(ranking['expected_value'][top])} "
        f"of the {EARNED[ranking['earned']]}.",
        f"The best fifth by click rate holds {figures.percent(by_clicks[top])}."
        if by_clicks
        else "",
    )


def _on_logs(summary: Mapping[str, Any]) -> Iterator[Finding]:
    for kind, counts in summary["events"].items():
        lost = {name: counts["dropped"].get(name, 0) for name in _UNUSED}
        share = sum(lost.values()) / max(counts["read"] - counts["dropped"].get("duplicate", 0), 1)
        if share > _MANY_DROPPED:
            causes = "; ".join(f"{n:,} {_UNUSED[name]}" for name, n in lost.items() if n) + "."
            if kind == "conversion" and (views := summary.get("view_through", 0)):
                causes += f" At least {views:,} of the unmatched are {VIEW_THROUGH}"
            yield Finding(
                "unsure" if share > _TOO_MANY_DROPPED else "note",
                f"{figures.percent(share)} of the {kind}s were not used.",
                causes,
            )
    records = summary.get("versions", [])
    if (held := sum(record["version"] is None for record in records)) > len(records) / 4:
        candidates = figures.counted(len(records), "candidate")
        yield Finding("note", f"The gate held back {held:,} of {candidates}.")
    if crowded := [f for f in summary.get("fields", []) if (f["collision_rate"] or 0) > CROWDED]:
        yield Finding(
            "note",
            f"Many values collide in {figures.counted(len(crowded), 'field')}.",
            "Raise the sizes of those marked as crowded under Fields.",
        )
    if outages := summary.get("outages"):
        yield Finding(
            "note",
            f"bidloop raised {figures.counted(len(outages), 'alarm')} on the logs.",
            "Outages lists them.",
        )
    if summary["model"]["delay"] == "oracle":
        yield Finding("unsure", "The oracle looks ahead, so no live model could do this well.")

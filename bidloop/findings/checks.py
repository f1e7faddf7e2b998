"""The four findings. Each must be both large and beyond chance, so a healthy campaign has none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from bidloop.findings.results import Leg, Result
from bidloop.findings.tally import OTHER
from bidloop_contract.config.campaigns import Campaign

_DOUBT = 0.001
_GOAL_SLACK = 1.1
_DELIVERED, _DELIVERY_DAYS = 0.8, 3
# Shares of its click rate that a creative has kept. A whole campaign's rate wanders, so a smaller
# loss counts only if the other creatives did not share it.
_WORN_ALONE, _WORN, _WORN_BESIDE_OTHERS, _WORN_SURELY = 0.5, 0.65, 0.7, 0.8
_WORN_ERRORS = 3
_WASTE, _LEAST_SHARE = 2.0, 0.02

Finding = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """One campaign's rows of the tally."""

    campaign: Campaign
    shown: pl.DataFrame
    closed: pl.DataFrame
    funnel: Sequence[Leg]
    today: int
    days: int
    whole_days: list[int]
    """Those on which it ran and that the logs cover."""

    def result(self, rows: pl.Expr) -> Result:
        return Result.of(self.shown.filter(rows), self.closed.filter(rows), self.funnel)

    def latest(self, days: int) -> pl.Expr:
        return pl.col("day") >= self.today - days

    def over_goal(self, result: Result, conversions: float) -> float | None:
        """Spend over what so many conversions are worth at the goal."""
        each = self.campaign.worth * (1 if self.campaign.measure == "CPA" else result.order or 0)
        if not (each > 0 and result.spend):
            return None
        return result.spend / (each * conversions) if conversions else math.inf

    def finding(self, kind: str, claim: str, evidence: str, change: str, **figures: Any) -> Finding:
        texts = {"claim": claim, "evidence": evidence, "change": change}
        subject = figures.pop("subject", None)
        about = {"kind": kind, "campaign": self.campaign.name, "subject": subject}
        return about | texts | {"figures": figures}


def off_goal(case: Case) -> Iterator[Finding]:
    campaign, days = case.campaign, case.days // 2
    result = case.result(case.latest(days))
    at_best = case.over_goal(result, result.at_most(_DOUBT, in_revenue=campaign.measure == "ROAS"))
    if at_best is None or at_best <= _GOAL_SLACK or result.spend is None:
        return
    over = case.over_goal(result, result.conversions) or 0
    target = campaign.target_cpa or campaign.target_roas or 0
    now, best = (target * r if campaign.measure == "CPA" else target / r for r in (over, at_best))
    stands = f"Its {campaign.measure} is {_amount(now)}" if result.arrived else "Nobody converts"
    pending = result.conversions - result.arrived
    yield case.finding(
        "off_goal",
        f"Off its goal. {stands}, against a target of {_amount(target)}.",
        f"Over the last {days} days it spent {_amount(result.spend)} for {result.arrived:,.0f} "
        f"conversions, with about {pending:,.0f} more pending. At the very best, its "
        f"{campaign.measure} comes to {_amount(best)}.",
        "Check its postbacks and landing page. If they are sound, "
        + (
            f"lower its bids by {1 - 1 / over:.0%}, or ease the target."
            if over < 50
            else "pause it."
        ),
        spend=result.spend,
        conversions=result.arrived,
        pending=pending,
        target=target,
        achieved=now if math.isfinite(now) else None,
        at_best=best,
    )


def under_delivering(case: Case) -> Iterator[Finding]:
    days, budget = case.whole_days[-_DELIVERY_DAYS:], case.campaign.daily_budget
    if not (budget and days and days[-1] >= case.today - 1):
        return
    spends = [case.result(pl.col("day") == day).spend for day in days]
    known = [spend for spend in spends if spend is not None]
    if known != spends or max(known[-1], sum(known) / len(days)) >= _DELIVERED * budget:
        return
    result = case.result(pl.col("day").is_in(days))
    if not result.bought:
        change = "It has no impressions. Check its name in the logs, and that a bidder carries it."
    elif (case.over_goal(result, result.conversions) or 0) > _DELIVERED:
        change = "It already pays what its goal allows. Widen its targeting, or ease the target."
    else:
        change = "Widen its targeting, raise its frequency cap or its bids, or move the budget."
    daily = sum(known) / len(days)
    yield case.finding(
        "under_delivering",
        f"Under-delivering. It spends {daily / budget:.0%} of its budget.",
        f"On its latest whole days it spent {', '.join(map(_amount, known))}, of "
        f"{_amount(budget)} a day.",
        change,
        daily_spend=daily,
        daily_budget=budget,
    )


def worn_out_creatives(case: Case) -> Iterator[Finding]:
    """Its click rate in the last third of its days against the first, publisher by publisher."""
    shown = case.shown.filter(case.latest(case.days), pl.col("impressions") > 0)
    for (name,), own in sorted(shown.partition_by("creative", as_dict=True).items()):
        days = own["day"].unique().sort().to_list()
        if name == OTHER or len(days) < 4 or days[-1] < case.today - 2:
            continue
        early, late = days[: len(days) // 3 + 1], days[-(len(days) // 3) - 1 :]
        kept, error = _click_ratio(own, early, late)
        others, their_error = _click_ratio(shown.filter(pl.col("creative") != name), early, late)
        beside = kept / others * math.exp(_WORN_ERRORS / 2 * math.hypot(error, their_error))
        large = kept < _WORN_ALONE or (kept < _WORN and beside < _WORN_BESIDE_OTHERS)
        if not (large and kept * math.exp(_WORN_ERRORS * error) < _WORN_SURELY):
            continue
        rates = [own.filter(pl.col("day").is_in(part)).sum() for part in (early, late)]
        before, after = (sums["clicks"].item() / sums["impressions"].item() for sums in rates)
        alone = not math.isfinite(their_error)
        yield case.finding(
            "worn_out_creative",
            f'The creative "{name}" is worn out. It has lost {1 - kept:.0%} of its click rate.',
            f"It went from {before:.2%} over its first {len(early)} days to {after:.2%} over its "
            f"last {len(late)}, and the loss is that on the same publishers."
            + ("" if alone else f" The other creatives moved by {others - 1:+.0%}."),
            "Replace or rest it, and lower the frequency cap.",
            subject=name,
            early_click_rate=before,
            late_click_rate=after,
            kept=kept,
        )


def wasteful_publishers(case: Case) -> Iterator[Finding]:
    recent = case.latest(case.days)
    whole = case.result(recent)
    measure = "spend" if whole.spend else "bought"
    sizes = case.shown.filter(recent).group_by("publisher").agg(pl.col(measure).sum())
    total = float(sizes[measure].sum())
    large = sizes.filter(pl.col(measure) > _LEAST_SHARE * total, pl.col("publisher") != OTHER)
    for name, size in large.sort(measure, "publisher", descending=True).iter_rows():
        own = case.result(recent & (pl.col("publisher") == name))
        rest = case.result(recent & (pl.col("publisher") != name))
        if size >= total or not rest.arrived:
            continue
        due = rest.conversions * size / (total - size)
        at_most = own.at_most(_DOUBT / len(large))
        at_least_due = due * math.exp(-2 / math.sqrt(rest.arrived))
        over_goal = case.over_goal(own, at_most)
        if at_most * _WASTE > at_least_due or (over_goal is not None and over_goal <= _GOAL_SLACK):
            continue
        brings = own.conversions / (own.conversions + rest.conversions)
        what = "spend" if whole.spend else "traffic"
        yield case.finding(
            "wasteful_publisher",
            f'The publisher "{name}" is wasteful. It takes {size / total:.0%} of the {what}, and '
            f"brings {brings:.0%} of the conversions.",
            f"It brought {own.conversions:,.0f}, pending ones counted. Elsewhere in the campaign, "
            f"the same {what} brings {due:,.0f}.",
            f"Exclude it, or bid {1 - own.conversions / due:.0%} less there."
            if own.conversions > due / 20
            else "Exclude it, and look at its clicks for fraud.",
            subject=name,
            share=size / total,
            conversions=own.conversions,
            elsewhere=due,
        )


def _click_ratio(shown: pl.DataFrame, early: list[int], late: list[int]) -> tuple[float, float]:
    """Mantel and Haenszel's ratio of late to early click rates, and the error of its logarithm."""
    parts = [
        shown.filter(pl.col("day").is_in(days))
        .group_by("creative", "publisher")
        .agg(pl.col("impressions", "clicks").sum())
        for days in (early, late)
    ]
    both = parts[0].join(parts[1], ["creative", "publisher"])
    n0, k0, n1, k1 = both.drop("creative", "publisher").to_numpy().T
    after, before = (k1 * n0 / (n0 + n1)).sum(), (k0 * n1 / (n0 + n1)).sum()
    if before < 5:
        return 1.0, math.inf
    after = max(after, 0.25)
    variance = (n0 * n1 * (k0 + k1) / (n0 + n1) ** 2).sum() / (after * before)
    # Impressions come in runs of like users, so publishers disagree by more than chance allows.
    clicks, late_share = k0 + k1, n1 * after / (n0 * before + n1 * after)
    spread = (clicks * late_share * (1 - late_share))[clicks >= 5]
    gaps = (k1 - clicks * late_share)[clicks >= 5]
    unevenness = (gaps**2).sum() / spread.sum() if len(spread) > 1 else 1
    return float(after / before), math.sqrt(variance * max(unevenness, 1))


def _amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


CHECKS = (off_goal, under_delivering, worn_out_creatives, wasteful_publishers)

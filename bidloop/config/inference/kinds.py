"""Which log is which, and which of their columns joins them."""

import re

from bidloop.config.inference.samples import Column, Sample
from bidloop_contract.events.kinds import Kind

CLICKED = r"^(?:is_|was_|has_)?(?:click|clicks|clicked|clk)$"
CONVERTED = (
    r"^(?:is_|was_|has_)?(?:attributed|conversions?|converted|conv|install(?:ed)?|purchased?|sale)$"
)
VALUE = r"value|revenue|amount|sales?|total|payout|gmv"

_WORDS = {
    Kind.CONVERSION: "conv|conversion|converted|order|install|purchase|postback|sale|lead|signup",
    Kind.CLICK: "click|clk",
    Kind.IMPRESSION: "imp|impr|impression|view|show|display|win|served",
}
_ID = r"^(?:(?:auction|request|req|bid|imp|impression|click)_?)?(?:id|uuid)$"
_NOT_THE_ID = r"user|uid|device|cookie|ip|order|event|campaign|url|agent"


def kind_in(text: str) -> Kind | None:
    words = re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    found = (
        k for k, names in _WORDS.items() if any(re.fullmatch(f"({names})s?", w) for w in words)
    )
    return next(found, None)


def flag_named(sample: Sample, pattern: str) -> Column | None:
    return next((c for c in sample.columns if c.named(pattern) and c.is_flag and c.distinct), None)


def split_mixed(sample: Sample) -> list[Sample]:
    """One sample for each kind, if a column says of each row which it is."""
    for column in sample.columns:
        if 1 < column.distinct <= 20 and column.filled > 0.9:
            values = column.values.unique().sort().to_list()
            by_kind = {kind: [v for v in values if kind_in(v) is kind] for kind in Kind}
            kinds = [kind for kind in Kind if by_kind[kind]]
            if Kind.CLICK in kinds and len(kinds) > 1 and not column.named("touch"):
                return [sample.where(column, by_kind[kind], kind) for kind in kinds]
    return [sample]


def assign_kinds(samples: list[Sample]) -> None:
    """By what a log holds, else by its name, and else by its size."""
    for sample in samples:
        if sample.only or not sample.paths:
            continue
        if flag_named(sample, CLICKED):
            sample.kind = Kind.IMPRESSION
        elif preset := preset_for(sample):
            sample.kind = Kind.IMPRESSION if preset == "openrtb" else Kind.CONVERSION
        elif len(samples) == 1:
            sample.kind = sample.kind if sample.kind is Kind.IMPRESSION else None
    taken = {sample.kind for sample in samples}
    unknown = sorted((s for s in samples if s.kind is None), key=lambda s: -s.size)
    if len(samples) == 1 and unknown:
        first, *_ = unknown[0].columns
        labelled = first.is_flag and (unknown[0].headerless or first.named("^(?:label|y|target)$"))
        clicked_at = any(c.named("click|clicked") and c.filled < 0.9 for c in unknown[0].columns)
        unknown[0].kind = Kind.IMPRESSION if labelled or clicked_at else Kind.CLICK
        return
    free = [kind for kind in Kind if kind not in taken]
    if any(s.kind is Kind.IMPRESSION and flag_named(s, CLICKED) for s in samples):
        free = [kind for kind in free if kind is not Kind.CLICK]
    elif len(unknown) < len(free) and Kind.IMPRESSION in free:
        orders = unknown and any(c.named(f"{VALUE}|order") for c in unknown[-1].columns)
        free.remove(Kind.IMPRESSION if orders or Kind.CONVERSION not in free else Kind.CONVERSION)
    for sample, kind in zip(unknown, free, strict=False):
        sample.kind = kind


def preset_for(sample: Sample) -> str | None:
    if sample.column("imp.0.id") or sample.column("request.imp.0.id"):
        return "openrtb"
    if sample.column("event_time") and sample.column("appsflyer_id"):
        return "appsflyer"
    return "adjust" if sample.column("activity_kind") and sample.column("created_at") else None


def find_ids(samples: list[Sample]) -> dict[Kind | None, Column]:
    """The columns whose values the logs share. A single log has an id only if it is so named."""
    candidates = [[c for c in sample.columns if _may_be_id(c)] for sample in samples]
    if len(samples) == 1:
        named = [c for c in candidates[0] if c.named(_ID) and c.uniqueness > 0.5]
        return {samples[0].kind: max(named, key=lambda c: c.uniqueness)} if named else {}
    # The second log joins the one before it and the one after it by the same column.
    others = [0, *range(2, len(samples))]
    best: dict[Kind | None, Column] = {}
    best_fit = 0.0
    for middle in candidates[1]:
        ids, total = {samples[1].kind: middle}, 0.0
        for at in others:
            fits = {c: _fit(middle, c) if at else _fit(c, middle) for c in candidates[at]}
            if fit := max(fits.values(), default=0):
                ids[samples[at].kind], total = max(fits, key=fits.__getitem__), total + fit
        total *= 1.5 if middle is samples[1].columns[0] else 1  # where ids mostly stand
        if total > best_fit:
            best, best_fit = ids, total
    return best


def _may_be_id(column: Column) -> bool:
    if column.named(_ID):
        return True
    numbers = column.numbers
    fractional = numbers is not None and bool((numbers != numbers.floor()).any())
    plain = not column.probe.str.contains("[, ]").any()
    return column.uniqueness > 0.3 and plain and not fractional and column.typical_time is None


def _fit(parent: Column, child: Column) -> float:
    """Most of a child's ids are its parent's, where hardly any comes twice."""
    theirs, own = (c.values.str.to_lowercase().str.strip_suffix(".0") for c in (parent, child))
    shared = int(own.unique().is_in(theirs.implode()).sum()) / max(child.distinct, 1)
    fit = (shared + 0.05 * (shared > 0)) * parent.uniqueness**4
    # Ids that are named so count even if the first rows of two long logs have none in common.
    if parent.named(_ID) and child.named(_ID):
        fit += 0.04 if parent.name == child.name else 0.02
    return fit / 4 if parent.named(_NOT_THE_ID) or child.named(_NOT_THE_ID) else fit

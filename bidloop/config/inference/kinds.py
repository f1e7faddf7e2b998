"""Which log is which."""

import itertools
from collections.abc import Mapping, Sequence

from bidloop.config.inference.evidence import Succession, follows
from bidloop.config.inference.names import CLICKED, ID, ORDER_FACTS, kind_in
from bidloop.config.inference.samples import Column, Sample
from bidloop_contract.durations import MINUTE
from bidloop_contract.events.kinds import Kind

_MOST_WEIGHED = 6
_CLICK_DELAY = 5 * MINUTE
# What each sign is worth. The rows outweigh the names of both logs.
_ORDER, _NAME, _HINT = 3.0, 1.0, 0.5
_STEPS = {kind: step for step, kind in enumerate(Kind)}

_Kinds = tuple[Kind | None, ...]
_Successions = Mapping[tuple[int, int], Succession]


def label_named(sample: Sample, pattern: str) -> Column | None:
    return next((c for c in sample.columns if c.named(pattern) and c.is_label), None)


def preset_for(sample: Sample) -> str | None:
    if sample.column("imp.0.id") or sample.column("request.imp.0.id"):
        return "openrtb"
    if sample.column("event_time") and sample.column("appsflyer_id"):
        return "appsflyer"
    if sample.column("event_timestamp") and sample.column("event_params.ga_session_id"):
        return "ga4"
    return "adjust" if sample.column("activity_kind") and sample.column("created_at") else None


def split_mixed(sample: Sample, alone: bool) -> list[Sample]:
    """One sample for each kind, if a column says of each row which it is."""
    if preset_for(sample) == "ga4" and (names := sample.column("event_name")):
        sessions = [sample.where(names, ["session_start"], Kind.CLICK)] if alone else []
        return [*sessions, sample.where(names, ["purchase"], Kind.CONVERSION)]
    for column in sample.columns:
        if 1 < column.distinct <= 20 and column.filled > 0.9:
            values = column.values.unique().sort().to_list()
            by_kind = {kind: [v for v in values if kind_in(v) is kind] for kind in Kind}
            kinds = [kind for kind in Kind if by_kind[kind]]
            if Kind.CLICK in kinds and len(kinds) > 1 and not column.named("touch"):
                return [sample.where(column, by_kind[kind], kind) for kind in kinds]
    return [sample]


def assign_kinds(samples: list[Sample], doubts: list[str]) -> None:
    """Each sample comes with the kind that its name suggests, and leaves with the one that fits
    the evidence best, or with none."""
    samples = [sample for sample in samples if len(sample)]
    if len(samples) == 1:
        samples[0].kind = _stated(samples[0]) or _of_a_single_log(samples[0])
        return
    samples.sort(key=lambda sample: (sample.kind is None, -sample.size))
    for sample in samples[_MOST_WEIGHED:]:
        sample.kind = None
    samples = samples[:_MOST_WEIGHED]
    pairs = itertools.permutations(range(len(samples)), 2)
    successions = {(c, p): found for c, p in pairs if (found := follows(samples[c], samples[p]))}
    choices = [[stated, None] if (stated := _stated(s)) else [*Kind, None] for s in samples]
    scores = {
        kinds: _score(samples, kinds, successions)
        for kinds in itertools.product(*choices)
        if all(kinds.count(kind) <= 1 for kind in Kind)
    }
    best, *others = sorted(scores, key=lambda kinds: -scores[kinds])
    close = [kinds for kinds in others if scores[kinds] > scores[best] - _NAME]
    for at, (sample, kind) in enumerate(zip(samples, best, strict=True)):
        rival = next((kinds[at] for kinds in close if kinds[at] not in (kind, None)), None)
        if kind and sample.kind not in (None, kind) and not _stated(sample):
            doubts.append(
                f"{sample.name} is named like a log of {sample.kind}s, but by its ids and times it "
                f"holds the {kind}s. Check that."
            )
        elif kind and rival:
            doubts.append(f"{sample.name} is taken for the {kind}s, but may hold the {rival}s.")
        sample.kind = kind


def _stated(sample: Sample) -> Kind | None:
    """The kind that a log's own columns leave no doubt of."""
    if sample.only:
        return sample.kind
    if label_named(sample, CLICKED):
        return Kind.IMPRESSION
    if preset := preset_for(sample):
        return Kind.IMPRESSION if preset == "openrtb" else Kind.CONVERSION
    return None


def _of_a_single_log(sample: Sample) -> Kind:
    first = sample.columns[0]
    labelled = first.is_label and (sample.headerless or first.named("^(?:label|y|target)$"))
    clicked_at = any(c.named("click|clicked") and c.filled < 0.9 for c in sample.columns)
    shown = sample.kind is Kind.IMPRESSION or labelled or clicked_at
    return Kind.IMPRESSION if shown else Kind.CLICK


def _score(samples: Sequence[Sample], kinds: _Kinds, successions: _Successions) -> float:
    labelled = any(
        kind is Kind.IMPRESSION and label_named(sample, CLICKED)
        for sample, kind in zip(samples, kinds, strict=True)
    )
    score = 0.0 if labelled or Kind.CLICK in kinds else -2 * _ORDER  # nothing could be learned
    for sample, kind in zip(samples, kinds, strict=True):
        if kind is None:
            continue
        has_orders = any(column.named(ORDER_FACTS) for column in sample.columns)
        is_named = kind is sample.kind or kind is _stated(sample)
        is_timed = any(column.typical_time or column.named(ID) for column in sample.columns)
        score += 2 * _NAME if is_named else _NAME if is_timed else -_HINT  # else a lookup table
        score += _HINT * (has_orders and kind is Kind.CONVERSION)
        score -= _NAME * (labelled and kind is Kind.CLICK)
    for (child, parent), succession in successions.items():
        if (later := kinds[child]) is None or (earlier := kinds[parent]) is None:
            continue
        score += _ORDER if _STEPS[later] > _STEPS[earlier] else -_ORDER
        if succession.delay is not None and _STEPS[later] == _STEPS[earlier] + 1:
            score += _HINT * ((succession.delay <= _CLICK_DELAY) == (later is Kind.CLICK))
    return score

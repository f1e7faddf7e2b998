"""What two logs' rows show: which column joins them, and which of them comes later."""

from dataclasses import dataclass

import polars as pl

from bidloop.config.inference.names import ID, LOADER, NOT_THE_ID
from bidloop.config.inference.samples import Column, Sample
from bidloop_contract.events.kinds import Kind

_ENOUGH_SHARED = 5


@dataclass(frozen=True)
class Succession:
    delay: float | None
    """The median, in microseconds. None where only the ids show it."""


def follows(child: Sample, parent: Sample) -> Succession | None:
    """Whether the child's rows come after the parent's rows of the same ids. Where the times do
    not tell, the child's ids are a part of the parent's."""
    pairs = [(p, c) for p in _id_candidates(parent) for c in _id_candidates(child)]
    if not pairs:
        return None
    theirs, own = max(pairs, key=lambda pair: max(_fit(*pair), _fit(*reversed(pair))))
    shared = own.ids.drop_nulls().unique().is_in(theirs.ids.implode()).sum()
    if shared < min(_ENOUGH_SHARED, own.distinct, theirs.distinct) or not shared:
        return None
    both = _times(child, own).join(_times(parent, theirs), on="id", suffix="_parent")
    delays = both["time"] - both["time_parent"]
    later, earlier = (delays > 0).sum(), (delays < 0).sum()
    is_part = shared > 0.8 * own.distinct and shared < 0.8 * theirs.distinct
    is_whole = shared > 0.8 * theirs.distinct and shared < 0.8 * own.distinct
    if later > 4 * earlier and not is_whole:
        return Succession(float(delays.sort()[len(delays) // 2]))
    # A part that comes earlier has a wrong time zone: most parents have no child.
    return Succession(None) if is_part else None


def _times(sample: Sample, ids: Column) -> pl.DataFrame:
    """When each id first occurs. A row may also have the times of what led to it."""
    columns = [
        column.times
        for column in sample.columns
        if column.filled > 0.9 and column.typical_time is not None and not column.named(LOADER)
    ]
    times = pl.select(pl.max_horizontal(columns)).to_series() if columns else None
    rows = pl.DataFrame({"id": ids.ids, "time": times}, schema={"id": pl.String, "time": pl.Int64})
    return rows.filter(pl.col("time") > 0).group_by("id").min()


def _id_candidates(sample: Sample) -> list[Column]:
    return [column for column in sample.columns if _may_be_id(column)]


def find_ids(samples: list[Sample]) -> dict[Kind | None, Column]:
    """The columns whose values the logs share, or else those that are named as ids."""
    candidates = [_id_candidates(sample) for sample in samples]
    by_name = {
        sample.kind: max(named, key=lambda column: column.uniqueness)
        for sample, own in zip(samples, candidates, strict=True)
        if (named := [column for column in own if column.named(ID) and column.uniqueness > 0.5])
    }
    if len(samples) == 1:
        return by_name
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
    return by_name | best


def _may_be_id(column: Column) -> bool:
    if column.named(ID):
        return True
    if column.named(LOADER):
        return False
    numbers = column.numbers
    fractional = numbers is not None and bool((numbers != numbers.floor()).any())
    plain = not column.probe.str.contains("[, ]").any()
    return column.uniqueness > 0.3 and plain and not fractional and column.typical_time is None


def _fit(parent: Column, child: Column) -> float:
    """Most of a child's ids are its parent's, where hardly any comes twice."""
    found = child.ids.drop_nulls().unique().is_in(parent.ids.implode())
    shared = int(found.sum()) / max(child.distinct, 1)
    fit = (shared + 0.05 * (shared > 0)) * parent.uniqueness**4
    # Ids that are named so count even if the first rows of two long logs have none in common.
    if parent.named(ID) and child.named(ID):
        fit += 0.04 if parent.name == child.name else 0.02
    return fit / 4 if parent.named(NOT_THE_ID) or child.named(NOT_THE_ID) else fit

"""The rows of each table of outcomes. docs/outcomes.md describes the columns."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from agents.learner.steps import hazard_column
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import VIEW_SAMPLE, GoalHead
from bidloop_contract.models.outputs import P_CLICK, P_CONVERSION, VALUE
from streams.examples import Examples, RowType, is_sampled
from streams.hashing import unpadded

TEXTS = ("id", "campaign", "creative", "publisher")
INCUMBENT = ("incumbent_p_click", "incumbent_p_conversion")
_TIME = pl.Datetime("us", "UTC")


def outputs_of(plan: Plan) -> list[str]:
    return [*plan.goals.outputs, *(f"served_{name}" for name in plan.goals.outputs)]


def predictions(plan: Plan, entries: Array) -> pl.DataFrame:
    """A backtest's row for each auction that was scored."""
    time = pl.Series("time", entries["time"]).cast(_TIME if plan.timed else pl.Int64)
    numbers = _numbers(entries, {name: name for name in outputs_of(plan)})
    numbers.insert(len(plan.goals.outputs), _version(entries, "served_version"))
    return pl.DataFrame([unpadded(entries["id"]).rename("id"), time, *numbers])


def impressions(plan: Plan, rows: Examples, entries: Array) -> pl.DataFrame:
    rivals = (f"challenger_{name}_{P_CLICK}" for name in plan.challengers)
    names = {name: name for name in (*outputs_of(plan), *INCUMBENT, *rivals)}
    clicked = pl.Series("clicked", rows.clicked)
    return pl.DataFrame([*_auction(rows, entries), clicked, *_numbers(entries, names)])


def clicks(rows: Examples, entries: Array) -> pl.DataFrame:
    labels = {"alone": rows.row_type == RowType.LONE_CLICK, "observable": rows.observable}
    return pl.DataFrame(_auction(rows, entries)).with_columns(**labels)


def buckets(
    plan: Plan, head: GoalHead, rows: Examples, entries: Array, first_closed: Sequence[int]
) -> pl.DataFrame:
    """Every head's table has the same columns."""
    columns = [entries["numbers"][hazard_column(plan, head, edge)] for edge in head.edges]
    hazards = np.stack([np.zeros(len(rows), np.float32), *columns], axis=1)
    # What was predicted for a later step holds for those who came by a click.
    hazards[rows.viewed & bool(head.after)] = np.nan
    before, by_now = (hazards[np.arange(len(rows)), rows.bucket + n] for n in (0, 1))
    known_since = np.append(first_closed, [2**62] * len(head.edges)).astype(np.int64)
    labels = {
        "edge": pl.Series(np.array(head.edges)[rows.bucket]).cast(pl.Duration("us")),
        "converted": rows.converted_in <= rows.bucket,
        "converted_now": rows.converted_in == rows.bucket,
        "viewed": rows.viewed,
        "settled": (entries["scored_at"] > known_since[rows.bucket]) | (not plan.timed),
        "stands_for": np.where(head.of_views, VIEW_SAMPLE * is_sampled(rows.key), 1).astype("i1"),
    }
    amounts = {name: vars(rows)[name] for name in ("first_value", "revenue", "earned")}
    amounts |= {"p_by_now": -np.expm1(-by_now), "p_now": -np.expm1(before - by_now)}
    own = {P_CLICK: P_CLICK, P_CONVERSION: head.name, VALUE: head.value}
    names = own | {f"served_{plain}": f"served_{name}" for plain, name in own.items()}
    names |= {
        f"challenger_{c}_{P_CONVERSION}": f"challenger_{c}_{head.name}" for c in plan.challengers
    }
    # With several goals, nothing says which of them a present model predicts.
    is_only = len(plan.goals.steps) == 1 and not head.of_views
    names |= {name: name for name in INCUMBENT[: 2 if is_only else 1]}
    table = pl.DataFrame([*_auction(rows, entries), *_numbers(entries, names)]).with_columns(
        *(pl.Series(name, own, nan_to_null=True) for name, own in amounts.items()), **labels
    )
    if plan.model.delay != "buckets":
        return table
    # A prediction that was made for another window says nothing of this one.
    same = pl.Series(~np.isnan(hazards[:, -1]))
    whole_window = pl.Series(P_CONVERSION, -np.expm1(-hazards[:, -1]), nan_to_null=True)
    others = pl.col(f"^(served|challenger_.*)_{P_CONVERSION}$")
    return table.with_columns(pl.when(same).then(others), whole_window)


def _auction(rows: Examples, entries: Array) -> list[pl.Series]:
    times = {"time": entries["time"], "scored_at": entries["scored_at"], "closed_at": rows.due}
    return [
        *(unpadded(entries[name]).rename(name) for name in TEXTS),
        *(pl.Series(name, own).cast(_TIME) for name, own in times.items()),
        pl.Series("price", entries["price"], nan_to_null=True),
        *(_version(entries, name) for name in ("version", "served_version")),
    ]


def _version(entries: Array, name: str) -> pl.Series:
    numbers = pl.Series(name, entries[name])
    return numbers.set(numbers == 0, None)


def _numbers(entries: Array, names: Mapping[str, str]) -> list[pl.Series]:
    numbers = entries["numbers"]
    return [pl.Series(name, numbers[own], nan_to_null=True) for name, own in names.items()]

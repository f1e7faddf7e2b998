"""The live service's outcomes as an experiment's logs. The bids say whose each auction was."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from agents.recorder.stage import CLICKS, IMPRESSIONS
from bidloop.config import Config
from bidloop.report.live import LiveService
from bidloop.report.outcomes import Selection
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.errors import InputError


def recorded_tables(
    config: Config, goal: GoalHead, bids: Iterable[pl.DataFrame], scratch: Path
) -> dict[str, Any]:
    """Tables for Parquet files that it writes. Conversions come from the config's files if it
    has any, since only those can hold purchases with no ad behind them."""
    service = LiveService.read(config, scratch / "outcomes")
    (owners := scratch / "owners").mkdir()
    for number, rows in enumerate(bids):
        rows.select("id", "user").drop_nulls().write_parquet(owners / f"{number}.parquet")
    users = pl.scan_parquet(sorted(owners.iterdir()), glob=False).unique("id")

    def scan(*tables: str) -> pl.LazyFrame:
        if not (
            scans := [own for table in tables for own in Selection(service.folder).scans(table)]
        ):
            raise InputError(f"The service has recorded no outcomes in {tables[0]} yet.")
        return pl.concat(scans, how="diagonal")

    def table(name: str, rows: pl.LazyFrame) -> dict[str, Any]:
        rows.sink_parquet(path := scratch / f"{name}.parquet")
        return {name: {"files": [glob.escape(str(path))]}}

    auction = "id", "time", "campaign", "price"
    found = table(CLICKS, scan(CLICKS).select(auction).join(users, "id", how="left"))
    if config.impressions or not config.tables():
        found |= table(IMPRESSIONS, scan(IMPRESSIONS).select(auction).join(users, "id", how="left"))
    if config.conversions and config.conversions.files:
        return found | {"conversions": config.conversions.model_copy()}
    heads = (head for head in service.plan.goals.heads if head.goal == goal.goal)
    paid = pl.coalesce(pl.col("revenue").drop_nulls().last(), pl.col("first_value").max())
    orders = (
        scan(*map(service.plan.table_of, heads))
        .filter("converted")
        .group_by("id")
        .agg(time=pl.col("closed_at").min(), value=paid)
    )
    event = {"event": pl.lit(goal.events[0])} if goal.events else {}
    return found | table("conversions", orders.with_columns(**event))

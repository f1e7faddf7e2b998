"""Who is in an experiment, and what each of them did. Being in it must not depend on the cell."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from agents.joiner.privacy import pseudonyms_of
from agents.settings.experiments import ExperimentSettings
from bidloop.audiences.people import linked, read_people
from bidloop.config import Config
from bidloop.experiments.sequential import Moments, split_warning
from bidloop.experiments.user_logs import ExperimentLogs, UserEvents
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import Pseudonyms

MEASURES = (
    *("revenue", "conversions", "before", "impressions", "spend"),
    *("credited_revenue", "credited_conversions"),
)


@dataclass
class Population:
    settings: ExperimentSettings
    users: pl.DataFrame
    """A row per user, with no id: `cell`, the MEASURES, and from the bids, `bids` and features."""
    outcome: str
    """Revenue, unless no conversion has a value."""
    arrived: float
    warnings: list[str]

    def moments(self) -> dict[str, Moments]:
        """Without the bids, a cell holds its share of all users, seen or not: whom the logs
        mention depends on the cell, but those whom they leave out all earned nothing."""
        cells = self.settings.cells
        values = {c.name: self.users.filter(cell=c.name).select(MEASURES).to_numpy() for c in cells}
        if empty := [name for name, own in values.items() if not len(own)]:
            raise InputError(
                f'The logs have no user of the cell "{empty[0]}" yet. A holdout is seen only in '
                "[experiment] bids, and in conversions that have a user and no ad behind them."
            )
        if self.settings.bids:
            return {name: Moments.of(own) for name, own in values.items()}
        everyone = max(len(values[cell.name]) / cell.share for cell in cells)
        return {c.name: Moments.among(values[c.name], everyone * c.share) for c in cells}


def read_population(config: Config, *, live: bool = False) -> Population:
    if (settings := config.experiment) is None:
        raise InputError(
            "The config has no [experiment]. For a plain table, give --cell, --control and "
            "--outcome."
        )
    if personal := {*settings.features, *settings.numeric} & {*config.plan().features.personal}:
        raise InputError(f'[experiment]: "{min(personal)}" is personal, so it cannot be a feature.')
    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        logs = ExperimentLogs(config, settings, Path(scratch))
        activity = logs.read(live=live or not config.has_files())
    last = logs.end + logs.window
    orders = activity.orders.filter(pl.col("time") < last)
    outcome = "revenue" if orders["value"].is_not_null().any() else "conversions"
    users = _users(activity, orders, logs.start, outcome)
    if not len(users):
        raise InputError(
            "The logs name no user between the experiment's start and end. Check those, and user "
            "under each table."
        )
    cells = pl.Series("cell", [settings.cell_of(user).name for user in users["user"]], pl.String)
    split = _split_people(config, users["user"], cells, live=live) if config.identity else []
    users = users.drop("user").with_columns(cells)
    doubts = _doubts(settings, activity, orders.filter(pl.col("time") >= logs.start), users)
    return Population(settings, users, outcome, activity.arrived, [*logs.warnings, *doubts, *split])


def _split_people(config: Config, users: pl.Series, cells: pl.Series, *, live: bool) -> list[str]:
    """A cell follows from a device's id alone, so that it never changes when a link is made."""
    devices = pl.Series("device", pseudonyms_of(users.to_frame(), Pseudonyms.or_throwaway()))
    people = read_people(config, live=live or not config.has_files())[0]
    counts = linked(people.join(pl.DataFrame([devices, cells]), "device")).group_by("person")
    split = counts.agg(pl.col("cell").n_unique() > 1)["cell"]
    return [
        f"Of the {len(split):,} people who are known to have several devices, {split.sum():,} are "
        "split over cells. Their ads and orders mix, which makes lifts come out too small."
    ] * split.any()


def _users(activity: UserEvents, orders: pl.DataFrame, start: int, outcome: str) -> pl.DataFrame:
    users = activity.entries
    if users is None:
        seen = pl.concat([activity.ads["user"], orders["user"]]).drop_nulls().unique()
        users = pl.DataFrame(seen).with_columns(entered=pl.lit(start))
    value, after = pl.col("value").fill_null(0), pl.col("time") >= pl.col("entered")
    order, credited = (value >= 0).cast(pl.Float64), after & pl.col("touched").is_not_null()
    bought = (
        orders.join(users.select("user", "entered"), "user")
        .group_by("user")
        .agg(
            revenue=value.filter(after).sum(),
            conversions=order.filter(after).sum(),
            before=(value if outcome == "revenue" else order).filter(~after).sum(),
            credited_revenue=value.filter(credited).sum(),
            credited_conversions=order.filter(credited).sum(),
        )
    )
    users = users.join(activity.ads, "user", how="left").join(bought, "user", how="left")
    return users.with_columns(pl.col(MEASURES).fill_null(0)).sort("user")


def _doubts(
    settings: ExperimentSettings, activity: UserEvents, orders: pl.DataFrame, users: pl.DataFrame
) -> list[str]:
    found, ads = [], activity.ads
    shown, counted = int(ads["impressions"].sum()), int(users["impressions"].sum())
    if settings.bids:
        sizes = dict(users["cell"].value_counts().iter_rows())
        found.append(split_warning(sizes, {cell.name: cell.share for cell in settings.cells}))
        if strays := (users["logged_cell"] != users["cell"]).sum():
            found.append(
                f"The bidders logged another cell than the hash gives for {strays:,} of "
                f"{len(users):,} users. The salt, the shares or the cells' order has changed."
            )
    if counted < shown:
        found.append(
            f"{shown - counted:,} of {shown:,} impressions are left out, since they have no "
            "user" + (", or one who is not in the bids." if settings.bids else ".")
        )
    for holdout in (cell.name for cell in settings.cells if cell.holdout):
        own = users.filter(cell=holdout)
        if leaked := own["impressions"].sum():
            found.append(
                f"The split is not what was configured: the holdout saw {leaked:,.0f} impressions. "
                "Some bidder ignores it, or start is too early. Lifts come out too small."
            )
        if own["conversions"].sum() == 0 and users["conversions"].sum() > 0:
            found.append(
                "The holdout has no conversion. If the logs hold only those that follow an ad, "
                "nothing here is incremental: add every purchase, with its user."
            )
    for count, what in (
        (orders["user"].null_count(), "have no user, and are left out"),
        (orders["value"].null_count() % max(len(orders), 1), "have no value, and add no revenue"),
    ):
        found.append(f"{count:,} of {len(orders):,} conversions {what}." if count else None)
    if 0 < (priced := int(ads["priced"].sum())) < shown:
        found.append(f"{shown - priced:,} impressions have no price, so spend is too low.")
    return [message for message in found if message]

"""A log as the peers get it: joined, with one row for each click or impression."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from bidloop_contract.events.kinds import Kind
from tests.support.stages import read_logs

NEVER = 2**60


@dataclass(frozen=True)
class Rows:
    ids: pl.Series
    time: np.ndarray
    delay: np.ndarray
    """Until the first conversion, or NEVER if none came within the window."""
    window: int
    texts: pl.DataFrame
    numbers: pl.DataFrame
    """Both have the features that bidloop has, the hour and the weekday among them."""

    @classmethod
    def of(cls, config, *, instant=False):
        """With `instant`, each label is known as soon as its row has been scored."""
        plan, frames = read_logs(config)
        kinds = [kind for kind in (Kind.IMPRESSION, Kind.CLICK, Kind.CONVERSION) if kind in frames]
        shown, answers = (frames[kind] for kind in kinds[:2])
        window = (
            plan.join.click_window if kinds[0] == Kind.IMPRESSION else plan.goals.heads[0].edges[-1]
        )
        firsts = answers.group_by("id").agg(answered=pl.col("received").min())
        shown = shown.unique("id", keep="first", maintain_order=True).join(firsts, "id", "left")
        shown = shown.sort("received", "id").rename(lambda name: name.removeprefix("features."))
        delay = (pl.col("answered") - pl.col("received")).clip(0)
        delay = shown.select(pl.when(delay <= window).then(delay).otherwise(NEVER)).to_series()
        if instant:
            delay, window = delay * (delay == NEVER), 0
        texts = shown.select(name for name in plan.layout.categorical if name in shown.columns)
        if plan.timed:
            time = shown["time"].cast(pl.Datetime("us"))
            texts = texts.with_columns(hour=time.dt.hour(), weekday=time.dt.weekday())
        return cls(
            *(shown["id"], shown["received"].to_numpy(), delay.to_numpy(), window),
            *(texts.cast(pl.String).fill_null(""), shown.select(plan.layout.numeric)),
        )

    @property
    def labels(self):
        return self.delay < NEVER

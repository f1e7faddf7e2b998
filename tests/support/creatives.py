"""A made-up market whose clicks depend on what a creative shows, and on who sees it."""

import numpy as np
import polars as pl

from bidloop.simulator import START
from bidloop_contract.durations import DAY

AUDIENCES, LIFE_DAYS = 6, 4


def market_rows(classes, products, count, *, days=20, rate=0.03, seed=0):
    """`classes` and `products` say in codes what each creative shows. Each runs for a few days."""
    rng = np.random.default_rng(seed)
    order, moments = rng.permutation(len(classes)), np.arange(count) * (days / count)
    launches = np.linspace(-LIFE_DAYS + 1, days - 1, len(classes))
    first, end = launches.searchsorted(moments - LIFE_DAYS), launches.searchsorted(moments, "right")
    turn = rng.integers(first, end)
    creative, audience = order[turn], rng.integers(AUDIENCES, size=count)
    campaign, site = rng.integers(12, size=len(classes))[creative], rng.integers(40, size=count)
    scores = sum(rng.normal(0, 0.3, own.max() + 1)[own] for own in (campaign, site, audience))
    scores += rng.normal(0, 0.1, len(classes))[creative]
    for shown, for_all, by_audience in ((classes, 0.3, 0.5), (products, 0.2, 0.2)):
        effects = rng.normal(0, by_audience, (shown.max() + 1, AUDIENCES))
        effects += rng.normal(0, for_all, (len(effects), 1))
        scores += effects[shown[creative], audience]
    true = 1 / (1 + np.exp(-scores) * (1 - rate) / rate)
    codes = {"campaign": campaign, "creative": creative, "audience": audience, "site": site}
    return pl.DataFrame(
        {
            "id": np.arange(count),
            "time": START + (moments * DAY).astype(np.int64),
            **codes,
            "clicked": rng.random(count) < true,
            "true": true,
            "is_new": (moments - launches[turn] < 1) & (launches[turn] > days / 2),
        }
    ).with_columns(
        pl.col("id").cast(pl.String),
        pl.col("time").cast(pl.Datetime("us", "UTC")),
        *(pl.format(f"{name}-{{}}", name).alias(name) for name in codes),
    )


IMPRESSIONS = {"features": ["creative", "audience", "site"], "clicked": "clicked"}


def losses(rows, predictions, column):
    """Over all rows, the expected log loss. On new creatives' first days, its excess."""
    rows = rows.join(predictions.select("id", column), "id").drop_nulls(column)
    true, found = rows["true"].to_numpy(), rows[column].to_numpy().astype(np.float64)
    loss, least = (-true * np.log(p) - (1 - true) * np.log1p(-p) for p in (found, true))
    return loss.mean(), (loss - least)[rows["is_new"].to_numpy()].mean()


def write_vectors(path, classes, *, seed=0):
    """A catalogue in which a creative's vector tells its class, through noise."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(0, 1, (8, 24))[classes] + rng.normal(0, 1, (len(classes), 24))
    ids = [f"creative-{number}" for number in range(len(classes))]
    pl.DataFrame({"id": ids, "vector": map(str, vectors.round(3).tolist())}).write_csv(path)
    return path

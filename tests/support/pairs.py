"""A made-up log in which two fields of thousands of values each have an effect only together."""

import numpy as np
import polars as pl

from bidloop.simulator import START
from bidloop_contract.durations import DAY

CONTEXTS = {"daytime": 7, "weather": 9, "country": 80, "city": 230, "plan": 2, "place": 3}


def pair_rows(count, strength, *, rate=0.2, users=2000, items=3000, days=10, seed=0):
    """Each user keeps to 25 items. `strength` is the deviation of a pair's log-odds."""
    rng = np.random.default_rng(seed)

    def draw(values, shape=count):
        shares = 1 / (np.arange(values) + 5)
        return rng.choice(values, shape, p=shares / shares.sum())

    user, item = draw(users), draw(items, (users, 25))
    codes = {"viewer": user, "item": item[user, draw(25)]}
    codes |= {name: draw(values) for name, values in CONTEXTS.items()}
    scores = sum(rng.normal(0, 0.3, own.max() + 1)[own] for own in codes.values())
    pairs = np.unique(codes["viewer"] * items + codes["item"], return_inverse=True)[1]
    scores += strength * rng.standard_normal(pairs.max() + 1)[pairs]
    true = 1 / (1 + np.exp(scores.mean() - scores - np.log(rate / (1 - rate))))
    return pl.DataFrame(
        {
            "id": np.arange(count).astype(str),
            "time": START + np.arange(count) * (days * DAY // count),
            **{name: np.char.add(name[0], own.astype(str)) for name, own in codes.items()},
            "clicked": rng.random(count) < true,
            "true": true,
        }
    ).with_columns(pl.col("time").cast(pl.Datetime("us", "UTC")))


def pair_config(rows, folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows.drop("true").write_parquet(folder / "rows.parquet")
    names = ", ".join(f'"{name}"' for name in ("viewer", "item", *CONTEXTS))
    (folder / "pairs.toml").write_text(
        f'[impressions]\nfiles = ["rows.parquet"]\nclicked = "clicked"\nfeatures = [{names}]\n'
    )
    return folder / "pairs.toml"

"""A log with far more values than a small working set holds."""

import numpy as np
import polars as pl

from bidloop_contract.durations import DAY

START = 1_736_121_600_000_000
TABLES = """
[impressions]
files = ["impressions-*.parquet"]
features = ["site", "device"]
[clicks]
files = ["clicks-*.parquet"]
[conversions]
files = ["conversions-*.parquet"]
[join]
conversion_window = "6h"
"""


def many_values(folder, rows=30_000, sites=3000, devices=10**9, days=1.0, files=3, seed=0):
    """Sites have effects and devices have none. Returns the config, and the true click rates."""
    rng = np.random.default_rng(seed)
    site = (sites * rng.random(rows) ** 2).astype(int)
    campaign = rng.integers(0, 12, rows)
    score = rng.normal(0, 1, sites)[site] + rng.normal(0, 0.5, 12)[campaign] - 2
    shown = pl.DataFrame(
        {
            "id": [f"a{n}" for n in range(rows)],
            "time": START + np.sort(rng.integers(0, int(days * DAY), rows)),
            "campaign": [f"c{n}" for n in campaign],
            "site": [f"s{n}" for n in site],
            "device": [f"d{n}" for n in rng.integers(0, devices, rows)],
            "truth": 1 / (1 + np.exp(-score)),
        }
    )
    clicks = shown.filter(rng.random(rows) < shown["truth"].to_numpy())
    clicks = clicks.select("id", time=pl.col("time") + 20_000_000)
    orders = clicks.filter(rng.random(len(clicks)) < 0.2)
    delays = rng.integers(1, DAY // 5, len(orders))
    orders = orders.with_columns(time=pl.col("time") + delays, value=rng.gamma(2, 20, len(orders)))
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in {"impressions": shown, "clicks": clicks, "conversions": orders}.items():
        table = table.sort("time").with_columns(pl.col("time").cast(pl.Datetime("us", "UTC")))
        for number in range(files):
            table[number::files].write_parquet(folder / f"{name}-{number}.parquet")
    (folder / "bidloop.toml").write_text(TABLES)
    return folder / "bidloop.toml", shown.select("id", "truth")

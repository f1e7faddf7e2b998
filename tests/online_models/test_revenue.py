"""Revenue to day N, through the joiner and the learner, on users whose spending is known."""

import numpy as np
import polars as pl
import pytest

from bidloop.bidder import Model
from tests.support.stages import backtest

DAY, MIDNIGHT, USERS = 86_400, 1_736_121_600, 6000
CONFIG = """
[clicks]
files = ["clicks.csv"]
features = ["country"]
[conversions]
files = ["conversions.csv"]
[goals.install]
window = "3d"
[publish]
every = "1d"
"""


def learned(folder, days=8, change=lambda purchases: purchases, seed=0):
    """Every click installs. In 3 days a rich user buys 3 times for 2, and a poor one once."""
    random = np.random.default_rng(seed)
    rich = random.random(USERS) < 0.5
    users = pl.DataFrame({"id": np.arange(USERS), "country": np.where(rich, "rich", "poor")})
    users = users.with_columns(time=MIDNIGHT + pl.col("id") * days * DAY // USERS)
    purchases = users[np.arange(USERS).repeat(random.poisson(np.where(rich, 3, 1)))]
    delays = random.integers(60, 3 * DAY - 60, len(purchases))
    purchases = purchases.with_columns(pl.col("time") + delays, event=pl.lit("buy"), value=2.0)
    installs = users.with_columns(pl.col("time") + 30, event=pl.lit("install"))
    events = pl.concat([installs, change(purchases)], how="diagonal").drop("country").sort("time")
    events.filter(pl.col("time") < MIDNIGHT + days * DAY).write_csv(folder / "conversions.csv")
    users.write_csv(folder / "clicks.csv")
    (folder / "bidloop.toml").write_text(CONFIG)
    backtest(folder / "bidloop.toml", folder / "out")
    rows = [{"country": "rich"}, {"country": "poor"}]
    return Model.load(folder / "out").score(rows, shared={"time": MIDNIGHT})["value.install"]


def test_repeat_purchases_go_by_the_users_features(tmp_path):
    values = [learned(tmp_path, seed=seed) for seed in range(3)]
    assert np.mean(values, axis=0) == pytest.approx([6, 2], rel=0.07)


def test_early_revenue_teaches_before_any_window_has_closed(tmp_path):
    rich, poor = learned(tmp_path, days=2.5)
    assert rich / poor == pytest.approx(3, rel=0.25) and 3 < rich < 7


def test_refunds_are_taken_off(tmp_path):
    def refunded(purchases):
        refunds = purchases.gather_every(2).with_columns(pl.col("time") + 30, value=-2.0)
        return pl.concat([purchases, refunds])

    assert learned(tmp_path, change=refunded).sum() == pytest.approx(4, rel=0.12)


def test_a_price_in_the_wrong_unit_counts_for_little(tmp_path):
    wrong = pl.when(pl.int_range(pl.len()) == 7000).then(2e6).otherwise("value")
    found = learned(tmp_path, change=lambda purchases: purchases.with_columns(value=wrong))
    assert found == pytest.approx([6, 2], rel=0.12)

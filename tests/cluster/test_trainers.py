"""Several trainers, whose changes are merged after each round."""

import polars as pl
import pytest

from online_models.metrics import log_loss
from tests.support.many_values import many_values
from tests.support.stages import backtest, variant


@pytest.mark.parametrize(("trainers", "cost"), [(4, 0.003), (16, 0.01)])
def test_they_lose_little_and_repeat_whatever_the_batches(tmp_path, monkeypatch, trainers, cost):
    config, _ = many_values(tmp_path, rows=60_000, sites=300, devices=50, days=0.04)

    def run(count):
        tables = f'[publish]\nevery = "never"\n[cluster]\ntrainers = {count}'
        summary = backtest(variant(config, tables), tmp_path / "out")
        rows = pl.read_parquet(tmp_path / "out" / "outcomes" / "impressions").tail(20_000)
        return summary["weights_sha256"], log_loss(
            *(rows[n].to_numpy() for n in ("clicked", "p_click"))
        )

    one, several = run(1), run(trainers)
    assert one[0] != several[0] and several[1] < one[1] * (1 + cost)
    monkeypatch.setattr("streams.files.timeline.SLICE_ROWS", 7000)
    assert run(trainers) == several

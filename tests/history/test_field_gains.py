import json

import numpy as np
import polars as pl
import pytest

from tests.support.history import bidloop


@pytest.mark.slow
def test_it_tells_signal_from_noise_and_keeps_one_of_two_twins(tmp_path):
    rng, count = np.random.default_rng(0), 30_000
    signal, twin, noise = rng.integers(20, size=(3, count))
    number = rng.lognormal(0, 1, count)
    effects = rng.normal(0, 0.6, (2, 20))
    odds = np.exp(-2 + effects[0, signal] + effects[1, twin] + 0.4 * np.log(number))
    fields = {"signal": signal, "noise": noise, "twin": twin, "other twin": twin + 100, "n": number}
    rows = pl.DataFrame(fields | {"clicked": rng.random(count) < odds / (1 + odds)})
    rows.write_csv(tmp_path / "log.csv")
    (config := tmp_path / "bidloop.toml").write_text(
        '[impressions]\nfiles = ["log.csv"]\nclicked = "clicked"\nnumeric = ["n"]\n'
        'features = ["signal", "noise", "twin", "other twin"]\n[features]\nexact = ["noise"]'
    )
    found = json.loads(bidloop("features", config, "--json"))
    gains = {name: own["click"] for name, own in found["fields"].items()}

    assert gains["signal"]["low"] > 0.01 and gains["n"]["low"] > 0.005
    assert gains["noise"]["low"] < 0 and gains["noise"]["high"] < 0.001
    assert "noise" in found["drop"] and len(found["drop"]) == 2
    verdicts = sorted(found["fields"][name]["verdict"] for name in ("twin", "other twin"))
    assert verdicts == ["drop", "twin"]

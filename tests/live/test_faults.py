import pytest

from benchmarks import faults

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


def test_a_short_run_of_every_fault_changes_nothing(tmp_path):
    """`run` itself compares the counts and weights with the backtest's."""
    mix = {"kill": 2, "wipe": 1, "freeze": 1, "broker": 1}
    figures = faults.run(tmp_path, seed=1, faults=mix, impressions=30_000, patient=True)

    assert figures["examples, each sent once"] > figures["events"] > 30_000
    assert figures["checkpoints restored"] and figures["versions that the bidder held"]

import threading
import time
from types import SimpleNamespace

import pytest

from benchmarks import faults

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


def test_a_short_run_of_every_fault_changes_nothing(tmp_path):
    """`run` itself compares the counts and weights with the backtest's, and watches progress."""
    mix = {"kill": 2, "wipe": 1, "freeze": 1, "broker": 1}
    figures = faults.run(tmp_path, seed=1, faults=mix, impressions=30_000, every="1d", patient=True)

    assert figures["examples, each sent once"] > figures["events"] > 30_000
    assert figures["checkpoints restored"] and figures["versions that the bidder held"]
    assert figures["faults recovered from"] == sum(mix.values())


@pytest.mark.parametrize("lag", [0, 7])
def test_a_part_that_is_silent_or_stands_still_beside_ready_workers_fails_the_run(lag):
    part = {"name": "learner", "worker": "a", "clock": None, "lag": lag}
    part["reported_s_ago"] = 0 if lag else 200
    loop = SimpleNamespace(status=lambda: {"parts": [part]})
    crew = SimpleNamespace(loop=loop, workers=[SimpleNamespace(is_ready=lambda: True)])
    recoveries = faults.Recoveries(crew)
    recoveries.open_faults.append(time.time() - 100)
    with pytest.raises(AssertionError, match="learner"):
        recoveries.watch(threading.Event())

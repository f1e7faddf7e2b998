"""Keep a small service's state and a model version as tests/fixtures/format-<N>.

python -m scripts.freeze_formats

Run it when a stored format is raised, and keep the older folders: a later release must read each
of them, or refuse it by name. It needs Java and Maven for a broker. The logs are simulated.
"""

import json
import shutil
import tempfile
from pathlib import Path

from state.stamp import STATE_FORMAT
from tests.support.kafka import Broker
from tests.support.live import Loop, outcome, simulated, to_toml

FIXTURE = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / f"format-{STATE_FORMAT}"
TABLES = {
    "impressions": {"files": ["logs/impressions.csv"], "features": ["device", "placement"]},
    "clicks": {"files": ["logs/clicks.csv"]},
    "conversions": {"files": ["logs/conversions.csv"]},
    "publish": {"every": "12h"},
    "net": {"sample": 1000},
    "kafka": {"partitions": 1, "prefix": "frozen"},
}


def main():
    with tempfile.TemporaryDirectory() as name, Broker(Path(name, "kafka")) as broker:
        folder = Path(name)
        simulated(folder / "logs", impressions=3000, days=2)
        tables = {"kafka": TABLES["kafka"], "state": {"checkpoint_every": "1h"}}
        with Loop(broker.address, folder, TABLES, **tables) as loop:
            loop.replay()
            worker = loop.start()
            events, weights = outcome(loop.wait_until(lambda status: status["version"]))
            assert worker.stop() == 0
            shutil.rmtree(FIXTURE, ignore_errors=True)
            loop.command("models get", "--out", FIXTURE / "model")
        # RocksDB's own logs name this machine's paths, and are no part of the state.
        clutter = shutil.ignore_patterns("LOG*", "*.lock", "LOCK", "faust")
        shutil.copytree(folder / "state-data", FIXTURE / "state", ignore=clutter)
    (FIXTURE / "bidloop.toml").write_text(to_toml(TABLES))
    expected = {"events": events, "weights_sha256": weights}
    (FIXTURE / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    print(FIXTURE)


if __name__ == "__main__":
    main()

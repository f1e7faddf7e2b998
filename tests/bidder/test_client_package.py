"""`bidloop-client`, installed as a bidder's team would install it."""

import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from bidloop import InputError
from bidloop.config import Config, load_config
from bidloop_contract.config.inputs import InputConfig
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import Cluster
from streams.decoding.codec import Decoder
from streams.kafka.model_writer import ModelWriter
from tests.support.versions import ModelTopic, trained_version

ROOT = Path(__file__).resolve().parents[2]
CONFIG = """
[impressions]
features = ["site"]
[clicks]
[model]
kind = "lr"
[kafka]
brokers = ["{broker}"]
prefix = "{prefix}"
partitions = 1
"""
BIDDER = """
import json, sys
import agents, state
import bidloop
from bidloop.bidder import Bidder, Campaign, MemoryLedger, Model, Profiles, Request, openrtb

shoes = Campaign(name="shoes", target_cpa=20, daily_budget=500)
(offer,) = openrtb.read_request('{"id": "r", "imp": [{"id": "1"}]}')
with Bidder(Model.follow(*sys.argv[1:], cache=False), [shoes], MemoryLedger()) as bidder:
    decision = bidder.decide(Request(offer.id, {"site": "news"}))
for packed in (False, True):
    with bidloop.Producer("bidloop.toml", packed=packed) as producer:
        producer.impression(decision.id, decision.features, campaign=decision.campaign)
Profiles(key="a key of some length").close()
print(json.dumps([agents.OWN, state.OWN, decision.bid, hasattr(bidloop, "backtest")]))
"""


def uv(*words):
    subprocess.run([ROOT / "scripts" / "uv", "--quiet", *words], check=True)


def test_both_distributions_have_one_version_and_the_same_bounds():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert all(client[key] == whole[key] for key in ("version", "requires-python"))
    wanted = {name.replace(",snappy,zstd", "") for name in whole["dependencies"]}
    assert set(client["dependencies"]) <= wanted


def test_a_producer_passes_over_the_services_tables_but_not_over_a_slip(tmp_path):
    path, others = tmp_path / "bidloop.toml", Config.model_fields.keys() - InputConfig.model_fields
    path.write_text("".join(f"[{table}]\nanything = 1\n" for table in others))
    assert len(others) > 8 and InputConfig.load(path).kinds() == tuple(Kind)
    path.write_text('[kafak]\nbrokers = ["a:1"]')
    with pytest.raises(InputError, match='Did you mean "kafka"'):
        InputConfig.load(path)


@pytest.mark.long
@pytest.mark.kafka
def test_it_bids_and_produces_beside_a_users_own_packages(broker, tmp_path):
    uv("build", ROOT / "client", "--out-dir", tmp_path)  # the wheel from the source archive
    (wheel,) = tmp_path.glob("*.whl")
    assert all(name.startswith("bidloop") for name in zipfile.ZipFile(wheel).namelist())

    uv("venv", tmp_path / "env", "--python", sys.executable)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for name in ("agents", "state"):
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text(f"OWN = {name!r}")
    python = tmp_path / "env" / "bin" / "python"
    uv("pip", "install", "--python", python, "--compile-bytecode", ROOT / "client")
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 220e6

    topic = ModelTopic(broker)
    ModelWriter(topic.name, topic.client).publish(trained_version())
    (tmp_path / "bidloop.toml").write_text(CONFIG.format(broker=broker, prefix=topic.prefix))
    command = [python, "-I", "-c", BIDDER, broker, topic.prefix]
    *own, bid, has_backtest = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert own == ["agents", "state"] and bid > 0 and not has_backtest

    config = load_config(tmp_path / "bidloop.toml")
    with Cluster(config.kafka) as cluster:
        records = cluster.read_all((config.kafka.input_topic(Kind.IMPRESSION), 0))
    times = [record.timestamp * 1000 for record in records]
    events, _ = Decoder(config, Kind.IMPRESSION).decode(
        [r.value for r in records], [0, 1], times, ""
    )
    assert events.select("id", "campaign", "features.site").rows() == [("r:1", "shoes", "news")] * 2

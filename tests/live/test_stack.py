"""The compose stack, as far as it can be tried without a Docker engine."""

import json
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import pytest
import yaml

from agents.runtime.monitoring.metrics import METRICS
from tests.support.dask_cluster import dask_options
from tests.support.kafka import free_port, wait_for
from tests.support.live import BIDLOOP
from tests.support.needs import need

ROOT = Path(__file__).resolve().parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
ALERTS = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def run_tool(name, *arguments, cwd=ROOT):
    need(shutil.which(name), f"{name} is not installed")
    done = subprocess.run([name, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_file_is_valid_mounts_what_exists_and_publishes_on_loopback_only():
    resolved = run_tool("docker-compose", "--profile", "*", "config", "--format", "json")
    services = json.loads(resolved)["services"]
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounts = [mount for mount in service["volumes"] if mount["type"] == "bind"]
        assert all(Path(mount["source"]).exists() for mount in mounts)
    assert not services["joiner"].keys() & {"ports", "container_name"}, "it could not be scaled"
    assert dask_options(services["scheduler"]["command"])["port"] == "8786"
    assert dask_options(services["parameter-server"]["command"])["scheduler"].endswith(":8786")
    near = [name for name, service in services.items() if "cluster" in service["networks"]]
    assert sorted(near) == ["learner", "parameter-server", "scheduler"]


def test_the_image_copies_what_exists_and_does_not_run_as_root():
    text = (ROOT / "Dockerfile").read_text()
    sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    copied = [
        name for line in re.findall(r"^COPY ([^-].*)", text, re.M) for name in line.split()[:-1]
    ]
    assert sorted(copied) == sorted(sent) and all((ROOT / name).exists() for name in copied)
    assert re.findall(r"^USER (.+)", text, re.M) == ["10001"]


@pytest.mark.slow
def test_promtool_accepts_the_config_and_the_dashboards_queries_and_each_alert_fires(tmp_path):
    folder = ROOT / "deploy/prometheus"
    run_tool("promtool", "check", "config", "prometheus.yml", cwd=folder)
    run_tool("promtool", "test", "rules", "alerts_test.yml", cwd=folder)
    assert all(rule["alert"] in (folder / "alerts_test.yml").read_text() for rule in ALERTS)
    rules = [{"record": "panel", "expr": q.replace("$__rate_interval", "1m")} for q in QUERIES]
    groups = [{"name": str(number), "rules": [rule]} for number, rule in enumerate(rules)]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": groups}))
    run_tool("promtool", "check", "rules", "panels.yml", cwd=tmp_path)


def test_alerts_and_panels_use_metrics_that_exist_and_the_manual_covers_them():
    used = re.findall(r"bidloop_(\w+)", " ".join(QUERIES + [rule["expr"] for rule in ALERTS]))
    assert used and set(used) <= METRICS.keys()
    manual = (ROOT / "docs/operations.md").read_text()
    assert [name for name in [*METRICS, *(r["alert"] for r in ALERTS)] if name not in manual] == []


@pytest.mark.kafka
@pytest.mark.slow
def test_the_services_own_commands_and_config_teach_the_bidder_from_its_wins(
    broker, valkey, tmp_path
):
    """Only addresses and the pace change: one machine has no name "kafka", and one port 9464."""
    prefix, ports, processes = f"test-{uuid.uuid4().hex[:8]}", {}, {}
    config = (ROOT / "deploy/compose/bidloop.toml").read_text().replace("kafka:9092", broker)
    config = config.replace('every = "1m"', 'every = "10s"')
    (tmp_path / "bidloop.toml").write_text(
        config.replace("[kafka]", f'[kafka]\nprefix = "{prefix}"')
    )
    bidder = f"127.0.0.1:{free_port()}"

    def local(words, name):
        port = str(ports.setdefault(name, free_port()))
        places = {"bidder:8090": bidder, "8090": bidder.split(":")[1], "9464": port}
        places |= {"0.0.0.0": "127.0.0.1", "/opt": str(ROOT), "valkey://ledger": valkey.url}
        pattern = "|".join(map(re.escape, places))
        words = [re.sub(pattern, lambda found: places[found[0]], word) for word in words]
        return [sys.executable if word == "python" else word for word in words]

    def start(name):
        service = SERVICES[name]
        program = local(service["entrypoint"], name) if "entrypoint" in service else BIDLOOP
        with (tmp_path / f"{name}.log").open("w") as log:
            command = [*program, *local(service["command"], name)]
            processes[name] = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)

    def get(path, posted=None):
        body = None if posted is None else json.dumps(posted).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{bidder}{path}", body, timeout=30) as response:
            return json.loads(response.read() or "null")

    def bidder_wins_with_a_version():
        for name, process in processes.items():
            assert process.poll() is None, (tmp_path / f"{name}.log").read_text()
        return re.search(r"^version [1-9]\d* won", (tmp_path / "bidder.log").read_text(), re.M)

    checked = ("joiner", "learner", "publisher", "recorder", "shader", "bidder")
    try:
        for name in (*checked, "simulator"):
            start(name)
        wait_for(bidder_wins_with_a_version, "the bidder to win with a version", seconds=400)
        wait_for(lambda: get("/health")["shading"], "the shader to reach the bidder")
        assert sum(get("/health")["spent"].values()) > 0
        with pytest.raises(urllib.error.HTTPError, match="403"):
            get("/notice?id=a&price=9")
        processes["simulator"].kill()
        request = {"id": "own", "at": 1, "imp": [{"id": "1", "banner": {}}]}
        burl = wait_for(lambda: get("/bid", request), "a bid", 30)["seatbid"][0]["bid"][0][
            "burl"
        ].partition(bidder)[2]
        for price in ("AUDIT", "0.001", "0.001"):
            get(burl.replace("${AUCTION_PRICE}", price), {})
        assert (tmp_path / "bidder.log").read_text().count("at a CPM of 0.00\n") == 1
        for name in reversed(checked):
            subprocess.run(local(SERVICES[name]["healthcheck"]["test"][1:], name), check=True)
            processes[name].terminate()
            assert processes[name].wait(60) == 0
    finally:
        for process in processes.values():
            process.kill()
            process.wait()

"""A real Kafka broker for tests, started with scripts/kafka."""

import runpy
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.needs import need

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "kafka"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return value


def group_lags(broker, group):
    """By topic and partition, as Kafka's own consumer-group tool shows them."""
    script = runpy.run_path(str(SCRIPT))
    command = [script["find_java"](), "-cp", f"{script['fetch_jars']()}/*"]
    command += ["org.apache.kafka.tools.consumer.group.ConsumerGroupCommand", "--describe"]
    command += ["--bootstrap-server", broker, "--group", group]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = (line.split() for line in table.splitlines() if line.startswith(f"{group} "))
    return {(row[1], int(row[2])): int(row[5]) for row in rows if row[5] != "-"}


def with_scram_listener(protocol):
    return with_listener(protocol, "SCRAM-SHA-512", "scram.ScramLoginModule required;")


def with_listener(protocol, mechanism, login):
    """A broker's settings, its open port, and a second one on which users sign in."""
    ports = {name: free_port() for name in ("CLIENT", "SAFE", "CONTROLLER")}
    settings = [
        "listeners=" + ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
        f"controller.quorum.voters=1@127.0.0.1:{ports['CONTROLLER']}",
        f"listener.security.protocol.map=CLIENT:PLAINTEXT,SAFE:{protocol},CONTROLLER:PLAINTEXT",
        f"sasl.enabled.mechanisms={mechanism}",
        f"listener.name.safe.{mechanism.lower()}.sasl.jaas.config="
        f"org.apache.kafka.common.security.{login}",
    ]
    return settings, ports["CLIENT"], ports["SAFE"]


class Broker:
    """A broker that can be stopped and started again on the same port and data."""

    def __init__(self, folder, settings=(), port=None):
        need(shutil.which("java") and shutil.which("mvn"), "Kafka needs Java 17 and Maven")
        self.folder, self.settings, self.port = Path(folder), settings, port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        command = [sys.executable, SCRIPT, "--port", str(self.port), "--data", self.folder]
        command += [f"--set={setting}" for setting in self.settings]
        with (self.folder / "broker.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_for(self._serves, "Kafka to start", seconds=400)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def _serves(self):
        from kafka import KafkaAdminClient
        from kafka.errors import KafkaError

        if self.process.poll() is not None:
            log = (self.folder / "broker.log").read_text()[-2000:]
            need(self.process.returncode != 2, log)
            pytest.fail(f"Kafka stopped:\n{log}")
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            admin = KafkaAdminClient(bootstrap_servers=self.address)
        except (OSError, KafkaError):
            return False
        try:
            return bool(admin.describe_cluster()["brokers"])
        finally:
            admin.close()


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """The address of a broker that all tests share. Each test uses a topic prefix of its own."""
    with Broker(tmp_path_factory.mktemp("kafka")) as running:
        yield running.address

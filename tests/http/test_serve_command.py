"""`bidloop serve` as a process."""

import socket

import psutil
import pytest
from click.testing import CliRunner

from bidloop.cli.commands.serve import command
from bidloop_contract.errors import InputError
from tests.support.kafka import wait_for
from tests.support.server import serve_process
from tests.support.versions import ModelTopic, make_version


def wait_until_ready(client):
    wait_for(lambda: client.ask("/v2/health/ready")[0] == 200, "the server to be ready")


def workers_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


@pytest.mark.slow
def test_workers_share_a_port_and_their_metrics_and_stop_on_sigterm(folder):
    with serve_process(folder, "--workers", 2, "--deadline-ms", 60_000) as (process, client):
        wait_until_ready(client)
        for worker in workers_of(process):
            worker.suspend()  # so that the other one must answer
            assert client.ask("/score", {"rows": [{}]})[1]["value"] == [3]
            worker.resume()
        metrics = client.metrics()
        assert (metrics["rows_total"], metrics["version 0"], metrics["version 1"]) == (2, 3, 3)
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_no_process_outlives_a_killed_one(folder, victim):
    with serve_process(folder, "--workers", 2) as (process, client):
        wait_until_ready(client)
        (workers_of(process)[0] if victim == "worker" else process).kill()
        errors = process.stderr.read()  # ends when the last process that holds the pipe does
        assert process.wait() != 0
    assert ("a worker ended" in errors) == (victim == "worker")


@pytest.mark.kafka
def test_given_a_config_it_follows_the_topic(broker, tmp_path):
    topic = ModelTopic(broker)
    config = topic.write_config(tmp_path)
    with serve_process(config, "--cache", tmp_path, "--deadline-ms", 60_000) as (_, client):
        assert client.ask("/v2/health/ready")[0] == 503
        for number in (2, 1):
            topic.force(make_version(number))
            wait_for(
                lambda n=number: client.ask("/score", {"rows": [{}]})[1].get("value") == [n],
                f"version {number}",
            )
        wait_until_ready(client)


def test_a_wrong_folder_or_a_taken_port_is_named(folder, tmp_path):
    with pytest.raises(InputError, match=r"manifest\.json"):
        CliRunner().invoke(command, [str(tmp_path)], catch_exceptions=False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        arguments = [str(folder), "--port", str(taken.getsockname()[1])]
        CliRunner().invoke(command, arguments, catch_exceptions=False)

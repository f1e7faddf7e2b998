"""`bidloop models`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from bidloop.bidder import Model
from bidloop.cli.commands.models import command
from bidloop.config import load_config
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.topics import ensure_topics
from streams.kafka.control import read_control
from streams.kafka.model_writer import ModelWriter
from tests.support.kafka import wait_for
from tests.support.versions import ModelTopic, make_version


def models(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def service(broker, tmp_path):
    """A config, and a writer that has published versions 1 to 3."""
    topic = ModelTopic(broker)
    config = topic.write_config(tmp_path)
    ensure_topics(load_config(config).kafka, ())
    writer = ModelWriter(topic.name, topic.client)
    for number in (1, 2, 3):
        writer.publish(make_version(number))
    yield config, writer
    writer.close()


@pytest.mark.kafka
def test_list_tells_each_versions_state(service):
    config, writer = service
    writer.pin(2)
    writer.publish(make_version(4))
    writer.hold({"time": "2026-01-02T00:00:00Z", "reason": "its [red]log loss is worse"})
    listed = json.loads(models("list", config, "--json").stdout)
    states = [version["state"] for version in listed["versions"]]
    assert states == ["previous", "current, pinned", "rolled back", "waiting for unpin"]
    assert "its [red]log loss is worse" in models("list", config).stdout.splitlines()[-1]


@pytest.mark.kafka
def test_get_writes_a_folder_that_loads(service, tmp_path):
    config, _ = service
    for choice, number in (((), 3), (("--version", 1), 1)):
        models("get", config, "--out", tmp_path / "out", *choice)
        assert Model.load(tmp_path / "out").score([{}]).value.tolist() == [number]
    with pytest.raises(InputError, match=r"Version 9 cannot be used.*1, 2, 3"):
        models("get", config, "--out", tmp_path / "out", "--version", 9)


@pytest.mark.kafka
def test_rollback_and_unpin_ask_the_publisher_and_wait_for_it(service):
    config, writer = service
    with Cluster(load_config(config).kafka) as cluster, ThreadPoolExecutor(1) as publisher:

        def apply(pinned, change):
            wait_for(lambda: read_control(cluster).pinned == pinned, "the request", 60)
            change()

        publisher.submit(apply, 2, lambda: writer.pin(2))
        assert "Version 2 is in service" in models("rollback", config, "--wait", 60).stdout
        writer.publish(make_version(4))
        publisher.submit(apply, None, writer.unpin)
        assert "Version 4 is in service" in models("unpin", config, "--wait", 60).stdout


@pytest.mark.kafka
def test_a_rollback_that_has_not_happened_is_no_success(service):
    config, writer = service
    with pytest.raises(TimeoutError, match="bidders still have version 3"):
        models("rollback", config, "--to", 1, "--wait", 0)
    writer.pin(1)
    with pytest.raises(InputError, match="No earlier version"):
        models("rollback", config)


@pytest.fixture
def answers(tmp_path):
    """Right answers to the probes of the version in `tmp_path`."""
    make_version().write(tmp_path)
    rows = [json.loads(line) for line in models("probes", tmp_path).stdout.splitlines()]
    return [{"p_click": p, "value": 1} for p in Model.load(tmp_path).score(rows).p_click.tolist()]


def verify(folder, answers, *options):
    (folder / "answers").write_text("".join(f"{json.dumps(answer)}\n" for answer in answers))
    return models("verify", folder, folder / "answers", *options)


def test_verify_passes_right_answers_and_points_at_a_wrong_one(tmp_path, answers):
    assert models("verify", tmp_path).exit_code == verify(tmp_path, answers).exit_code == 0
    answers[41]["p_click"] += 3e-6
    result = verify(tmp_path, answers)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[2].split()[:4] == ["p_click", "1", "3.0e-06", "42"]
    assert verify(tmp_path, answers, "--tolerance", 1e-5).exit_code == 0
    answers[41]["p_click"] = float("nan")
    assert verify(tmp_path, answers, "--tolerance", 1).exit_code == 1


def test_verify_takes_a_bidders_own_rows(tmp_path, answers):
    row = {"site": "a", "time": 5}
    answer = {"p_click": float(Model.load(tmp_path).score([row]).p_click[0]), "value": 1}
    (tmp_path / "rows").write_text(json.dumps(row))
    assert verify(tmp_path, [answer], "--rows", tmp_path / "rows").exit_code == 0
    (tmp_path / "rows").write_text('\n{"site": "a"}')
    with pytest.raises(InputError, match='line 2: the row needs the "time"'):
        verify(tmp_path, [answer], "--rows", tmp_path / "rows")


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda answers: [], "fewer lines"),
        (lambda answers: answers * 2, "more lines"),
        (lambda answers: [{"value": 1}], 'line 1: "p_click" must be there'),
        (lambda answers: [answers[0], [0.5]], "line 2: each line must be one JSON object"),
        (lambda answers: [answers[0] | {"version": 2}], "not from version 1"),
    ],
)
def test_verify_refuses_answers_that_it_cannot_compare(tmp_path, answers, spoil, problem):
    with pytest.raises(InputError, match=problem):
        verify(tmp_path, spoil(answers))

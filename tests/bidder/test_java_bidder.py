"""The Java example, built with Maven and run against a real broker."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from bidloop.bidder import Model
from bidloop.versions.verification import compare_answers, probe_rows
from bidloop_contract.models.manifest import Version
from streams.kafka.model_writer import ModelWriter
from tests.support.apps import app_market
from tests.support.kafka import wait_for
from tests.support.needs import need
from tests.support.stages import backtest
from tests.support.versions import ModelTopic, broken_versions, make_version, trained_version

pytestmark = [pytest.mark.kafka, pytest.mark.slow]


@pytest.fixture(scope="module")
def classpath(tmp_path_factory):
    need(shutil.which("mvn") and shutil.which("javac"), "the Java bidder needs a JDK and Maven")
    project = tmp_path_factory.mktemp("java") / "bidder"
    shutil.copytree(Path(__file__).parents[2] / "examples" / "java-bidder", project)
    subprocess.run(["mvn", "-q", "-B", "compile"], cwd=project, check=True)
    return f"{project}/target/classes:{project}/target/dependency/*"


@contextmanager
def java_bidder(classpath, topic, log, *goal):
    """Yields a function from a row to the Java bidder's answer."""
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [
                "java",
                "-XX:TieredStopAtLevel=1",
                "-cp",
                classpath,
                "Bidder",
                topic.broker,
                topic.name,
                *goal,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            encoding="utf-8",
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        ) as process,
    ):

        def ask(row):
            print(json.dumps(row, ensure_ascii=False), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or pytest.fail(log.read_text()))

        try:
            yield ask
        finally:
            process.kill()


# A trained version treats all unseen strings alike. In the made one, every hash has its own weight.
@pytest.mark.parametrize(
    "make", [trained_version, lambda: make_version(slots=60_000)], ids=["trained", "made"]
)
def test_java_and_python_agree_on_awkward_rows(classpath, broker, tmp_path, make):
    topic, version = ModelTopic(broker), make()
    writer = ModelWriter(topic.name, topic.client, transactional_id=topic.prefix)
    writer.publish(version)
    writer.close()
    with java_bidder(classpath, topic, tmp_path / "log") as ask:
        answers = [ask(row) for row in probe_rows(version.manifest)]
    (tmp_path / "answers").write_text("\n".join(map(json.dumps, answers)))
    version.write(tmp_path)
    found = compare_answers(Model.load(tmp_path), tmp_path / "answers", None, 1e-6)
    assert found.agree, found
    assert len({answer["p_click"] for answer in answers}) > 50


def test_it_scores_for_a_goal_and_refuses_one_that_the_version_lacks(classpath, broker, tmp_path):
    backtest(app_market(tmp_path, 6000), tmp_path / "out")
    topic, row = ModelTopic(broker), {"campaign": "unlisted", "time": 0}
    writer = ModelWriter(topic.name, topic.client, transactional_id=topic.prefix)
    writer.publish(Version.read(tmp_path / "out"))
    writer.close()
    with java_bidder(classpath, topic, tmp_path / "log", "purchase") as ask:
        answer, wanted = ask(row), Model.load(tmp_path / "out").score([row])
    for kind in ("p_conversion", "p_view_conversion", "value"):
        assert answer[kind] == pytest.approx(wanted[f"{kind}.purchase"][0])
    with (
        java_bidder(classpath, topic, tmp_path / "log", "signup") as ask,
        pytest.raises(pytest.fail.Exception, match="does not predict the goal signup"),
    ):
        ask(row)


def test_it_follows_a_rollback_and_refuses_bad_versions(classpath, broker, tmp_path):
    topic, log = ModelTopic(broker), tmp_path / "log"
    writer = ModelWriter(topic.name, topic.client, transactional_id=topic.prefix)
    for number in (1, 2):
        writer.publish(make_version(number))
    with java_bidder(classpath, topic, log) as ask:
        assert ask({})["value"] == 2
        writer.pin(1)
        wait_for(lambda: ask({})["value"] == 1, "the rollback")
        for count, problem in enumerate(("sha256", "format 2", "another p_click"), 1):
            topic.force(broken_versions(3)[problem])
            wait_for(lambda n=count: log.read_text().count("version 3:") == n, problem)
            assert ask({})["value"] == 1
        topic.force(make_version(3))
        wait_for(lambda: ask({})["value"] == 3, "a good version")
    writer.close()

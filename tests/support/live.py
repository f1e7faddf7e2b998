"""A live service for tests and benchmarks: real worker processes on a real broker."""

import json
import os
import signal
import subprocess
import sys
import time
import tomllib
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from kafka.errors import KafkaError

from bidloop.config import load_config
from bidloop.status import read_status
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster, open_producer
from streams.kafka.marks import MARK_KEY, Watermark
from tests.support.kafka import wait_for

BIDLOOP = [sys.executable, "-m", "bidloop"]
QUICK = {"kafka": {"session_timeout": "3s"}, "state": {"checkpoint_every": "3s"}}


def to_toml(tables):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {spell(v)}" for k, v in value.items()) + "}"
        return json.dumps(str(value) if isinstance(value, Path) else value)

    lines = []
    for name, own in tables.items():
        for table in own if isinstance(own, list) else [own]:
            lines.append(f"[[{name}]]" if isinstance(own, list) else f"[{name}]")
            lines += [*(f"{key} = {spell(value)}" for key, value in table.items()), ""]
    return "\n".join(lines)


class Worker:
    """One `bidloop run`."""

    def __init__(self, config, log, arguments=(), env=None, wrapper=()):
        self.log = log
        command = [*wrapper, *BIDLOOP, "run", config, "--port", "0", *arguments]
        with log.open("wb") as file:
            self.process = subprocess.Popen(command, stderr=file, env=os.environ | (env or {}))

    def text(self):
        return self.log.read_text()

    def lines(self):
        whole = self.text().split("\n")[:-1]
        return [json.loads(line) for line in whole if line.startswith("{")]

    def said(self, words):
        return sum(words in line["message"] for line in self.lines())

    def wait_until_it_says(self, words, times=1):
        def said():
            alive = self.process.poll() is None
            assert alive or self.said(words) >= times, self.text()[-3000:]
            return self.said(words) >= times

        wait_for(said, f'"{words}" in {self.log}')

    def get(self, path, seconds=30):
        """The status and text of one of its HTTP paths."""
        self.wait_until_it_says("Metrics and health")
        port = next(line["port"] for line in self.lines() if "port" in line)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{port}{path}", timeout=seconds) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def is_ready(self):
        """As a probe would judge, to which silence is a no."""
        try:
            return bool(self.said("Metrics and health")) and self.get("/readyz", 5)[0] == 200
        except OSError:
            return False

    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def exit_status(self):
        return self.process.wait(120)

    def stop(self):
        self.process.terminate()
        return self.exit_status()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Loop:
    """A config under a prefix of its own, and the workers that were started with it.

    `base` is a config file or its tables, and keyword arguments add to those tables.
    """

    def __init__(self, broker, folder, base, *, quick=True, **tables):
        self.folder, self.workers, self._started = Path(folder), [], 0
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tables = {}
        if isinstance(base, Path):
            home, base = base.parent, tomllib.loads(base.read_text())
            for table in base.values():
                if "files" in table:
                    table["files"] = [str(home / pattern) for pattern in table["files"]]
        place = {"kafka": {"brokers": [broker], "prefix": f"test-{uuid.uuid4().hex[:8]}"}}
        for changes in (QUICK if quick else {"state": {"dir": "state"}}, base, place, tables):
            self._merge(changes)
        self.configure()

    def configure(self, **tables):
        self._merge(tables)
        self.path = self.folder / "bidloop.toml"
        self.path.write_text(to_toml(self.tables))
        self.config = load_config(self.path)
        self.kafka = self.config.kafka

    def start(self, *arguments, disk=None, **options):
        """`disk` is a state folder of its own, as on another machine."""
        self._started += 1
        config = self.folder / f"worker-{self._started}.toml"
        state = self.tables["state"] | ({"dir": disk} if disk else {})
        config.write_text(to_toml(self.tables | {"state": state}))
        self.workers.append(Worker(config, config.with_suffix(".log"), arguments, **options))
        return self.workers[-1]

    def command(self, *words, status=0):
        """Run `bidloop NAME CONFIG OPTIONS`. NAME can be two words in one string."""
        name, *options = words
        command = [*BIDLOOP, *name.split(), self.path, *map(str, options)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def backtest(self, name="backtest"):
        from bidloop.backtests import run_backtest
        from streams.files import open_logs

        scratch = self.folder / f"{name}-scratch"
        scratch.mkdir()
        logs = open_logs(self.config, scratch)
        return run_backtest(self.config, logs, self.folder / name, report=False)

    def replay(self, **options):
        from bidloop.replay import replay_logs
        from streams.files import open_logs

        scratch = self.folder / f"replay-{uuid.uuid4().hex[:8]}"
        scratch.mkdir()
        return replay_logs(self.config, open_logs(self.config, scratch), **options)

    def send(self, table, records, **options):
        """As a user's producer would. A record is an event, or a (key, bytes, partition)."""
        producer = open_producer(self.kafka, **options)
        topic, sent = self.kafka.topic(table), []
        for record in records:
            if isinstance(record, dict):
                record = record["id"].encode(), json.dumps(record).encode(), None
            key, value, partition = record
            sent.append(producer.send(topic, value, key, partition=partition))
        places = [future.get(30) for future in sent]
        producer.close()
        return places

    def set_watermark(self, until):
        value = Watermark(until=until).model_dump_json().encode()
        for kind in self.config.kinds():
            self.send(f"{kind}s", [(MARK_KEY, value, n) for n in range(self.kafka.partitions)])

    def read(self, name):
        """Every committed record of one of the service's topics."""
        with Cluster(self.kafka) as cluster:
            partitions = cluster.partitions(self.kafka.topic(name))
            return [record for partition in partitions for record in cluster.read_all(partition)]

    def status(self):
        with Cluster(self.kafka) as cluster:
            return read_status(self.config, cluster)

    def wait_until(self, condition=lambda status: True, seconds=400, caught_up=True):
        """The first status that is caught up and meets the condition."""
        deadline, status = time.monotonic() + seconds, None
        while time.monotonic() < deadline:
            running = [worker for worker in self.workers if worker.process.poll() is None]
            assert running, "no worker runs:\n" + self.workers[-1].text()[-3000:]
            for worker in self.workers:
                assert not worker.said("unexpected error"), worker.text()[-3000:]
            try:
                status = self.status()
                if (status["caught_up"] or not caught_up) and condition(status):
                    return status
            except (InputError, KafkaError):  # the topics are still being made
                pass
            time.sleep(0.4)
        logs = "\n".join(worker.text()[-2000:] for worker in self.workers[-3:])
        raise AssertionError(f"waited {seconds} s, and the status is {status}\n{logs}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def _merge(self, tables):
        for name, table in tables.items():
            is_list = isinstance(table, list)
            self.tables[name] = table if is_list else self.tables.get(name, {}) | table


def outcome(summary):
    """What a backtest and a live service must agree on."""
    return summary["events"], summary["weights_sha256"]


def events_read(status):
    return sum(counts["read"] for counts in status["events"].values())


def folder_bytes(folder):
    total = 0
    for path in Path(folder).rglob("*"):
        with suppress(FileNotFoundError):  # a worker is at work in it
            total += path.stat().st_size
    return total


def simulated(folder, impressions=20_000, days=4, seed=3, **options):
    """The config of a small simulated funnel."""
    from bidloop.simulator import simulate

    return simulate("retail", folder, impressions=impressions, days=days, seed=seed, **options)


def event(id_, seconds_ago=0, **fields):
    """An event of about now, as a user's producer writes it."""
    return {"id": id_, "time": round((time.time() - seconds_ago) * 1000), **fields}


SHORT_WINDOWS = {
    "impressions": {"features": ["site"]},
    "clicks": {},
    "conversions": {},
    "join": {"click_window": "2s", "conversion_window": "4s", "grace": "2s", "reorder": "1s"},
    "publish": {"every": "never"},
    "kafka": {"idle": "1s", "partitions": 2},
}
"""The tables of a service whose windows close while a test waits."""

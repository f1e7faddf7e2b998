"""A seeded run of crashes, lost disks, freezes and broker restarts, against the backtest.

python -m benchmarks.faults [--seed N] [--patient]

The seed fixes the logs and the order, victims and delays of the faults. Where exactly a kill
falls is up to the machine. Faults follow each other so closely that many fall while a worker is
still recovering. With --patient, each falls on a loop that had caught up, which takes longer.

Within a minute of each fault every part must be at work again, or some worker's /readyz must fail.
"""

import argparse
import hashlib
import json
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from kafka.errors import KafkaError

from bidloop.bidder import Model
from bidloop_contract.errors import InputError
from state.migrations.examples import read_example_batch
from tests.support.kafka import Broker, wait_for
from tests.support.live import Loop, outcome, simulated

LONG = {"kill": 50, "wipe": 10, "freeze": 5, "broker": 3}
SESSION_S = 3
RECOVERY_S = 60


class Crew:
    """Workers with all roles, each on a disk of its own."""

    def __init__(self, loop):
        self.loop, self.workers = loop, []

    def resize(self, size):
        while len(self.workers) < size:
            self.workers.append(self.loop.start(disk=self._disk(len(self.workers))))
        while len(self.workers) > size:
            self.at_work()
            self.workers[-1].wait_until_it_says("Metrics and health")
            assert self.workers.pop().stop() == 0

    def at_work(self):
        """The numbers of the workers that hold state, once there is one."""

        def holding():
            for number, worker in enumerate(self.workers):
                if worker.process.poll() is not None:  # allowed only if it began without a broker
                    assert "did not answer" in worker.text(), worker.text()[-3000:]
                    assert not worker.said("is at work"), worker.text()[-3000:]
                    self.kill(number, wipe=False)
            return [n for n, worker in enumerate(self.workers) if worker.said("is at work")]

        return wait_for(holding, "a worker to take up work", seconds=240)

    def kill(self, number, *, wipe):
        self.workers[number].kill()
        if wipe:
            shutil.rmtree(self._disk(number))
        self.workers[number] = self.loop.start(disk=self._disk(number))

    def freeze(self, number):
        """Until the group has given its work to others."""
        before = sum(worker.said("is at work") for worker in self.workers)
        self.workers[number].freeze()
        deadline = time.monotonic() + 10 * SESSION_S
        time.sleep(SESSION_S + 1)
        while len(self.workers) > 1 and time.monotonic() < deadline:
            if sum(worker.said("is at work") for worker in self.workers) > before:
                break
            time.sleep(0.2)
        time.sleep(1)
        self.workers[number].thaw()

    def _disk(self, number):
        return self.loop.folder / f"disk-{number}"


class Recoveries:
    """Times how long after each fault it takes until every part has been seen at work."""

    def __init__(self, crew):
        self.crew, self.open_faults, self.seconds = crew, [], []
        self._worked_at, self._places = {}, {}

    def watch(self, stopping):
        was_ready = False
        while not stopping.wait(1):
            try:
                self._look()
            except (InputError, KafkaError):  # the broker is away, or the topics are not yet made
                was_ready = False
                continue
            if not self.open_faults or time.time() < self.open_faults[0] + RECOVERY_S:
                was_ready = False
                continue
            # Twice, with a look in between, since a first report takes a moment.
            ready = all(worker.is_ready() for worker in list(self.crew.workers))
            idle = [name for name, at in self._worked_at.items() if at < self.open_faults[0]]
            assert not (ready and was_ready), f"all say ready, but {idle} are not at work"
            was_ready = ready

    def _look(self):
        """A part is at work if it reports, and has either moved or nothing to read."""
        for part in self.crew.loop.status()["parts"]:
            name, place = part["name"], (part["lag"], part["clock"])
            self._worked_at.setdefault(name, 0)
            if part["worker"] and (not part["lag"] or place != self._places.get(name, place)):
                self._worked_at[name] = time.time() - part["reported_s_ago"]
            self._places[name] = place
        while self.open_faults and min(self._worked_at.values()) > self.open_faults[0]:
            self.seconds.append(time.time() - self.open_faults.pop(0))


def send(loop, until):
    while True:
        try:
            return loop.replay(until=until)
        except KafkaError:  # the broker is restarting
            time.sleep(1)


def bid(loop, stopping):
    """Score all along. Returns the versions that answered."""
    held = []
    with Model.follow(loop.kafka.brokers[0], loop.kafka.prefix, cache=False, wait_s=0) as model:
        while not stopping.wait(0.1):
            assert model.ready or not held, "the bidder lost its model"
            if model.ready:
                scores = model.score([{"device": "phone"}])
                assert all(np.isfinite(values).all() for values in scores.outputs.values())
                held.append(scores.version)
    assert held == sorted(held), "the version went down without a rollback"
    return sorted(set(held))


def check_model_topic(loop):
    """Whenever `current` moved, the version was whole. Returns how often it moved."""
    records, moves = {}, 0
    for record in loop.read("models"):
        records[record.key.decode()] = record.value
        if record.key == b"current":
            number, moves = json.loads(record.value)["version"], moves + 1
            manifest = json.loads(records[f"manifest/{number}"])
            chunks = [records[f"chunk/{number}/{index}"] for index in range(manifest["chunks"])]
            assert hashlib.sha256(b"".join(chunks)).hexdigest() == manifest["sha256"]
    return moves


def check_one_history(loop):
    """Kafka holds each joiner's rows exactly once. Returns how many there are."""
    rows, columns = Counter(), loop.config.plan().joining.record
    for record in loop.read("examples"):
        batch = read_example_batch(record.value, columns)
        assert batch.first == rows[batch.partition]
        rows[batch.partition] += len(batch.examples)
    return rows.total()


def run(folder, seed, faults, impressions, *, every="6h", patient=False, say=print):
    """Workers go 1, 3, 2 over the run, and each fault falls while new events are on their way."""
    chance = random.Random(seed)
    order = [fault for fault, count in faults.items() for _ in range(count)]
    chance.shuffle(order)
    config = simulated(folder / "logs", impressions, days=10, format="parquet", seed=seed)
    tables = {
        "kafka": {"session_timeout": f"{SESSION_S}s"},
        "state": {"checkpoints": folder / "checkpoints", "checkpoint_every": "10s"},
        "publish": {"every": every},
    }
    stopping = threading.Event()
    with (
        Broker(folder / "kafka") as broker,
        Loop(broker.address, folder, config, **tables) as loop,
        ThreadPoolExecutor(3) as threads,
    ):
        expected, crew = loop.backtest(), Crew(loop)
        ends = np.linspace(expected["start"], expected["end"], len(order) + 2, dtype=np.int64)
        bidding = threads.submit(bid, loop, stopping)
        recoveries = Recoveries(crew)
        watching = threads.submit(recoveries.watch, stopping)
        try:
            for step, fault in enumerate(order):
                share = step / len(order)
                crew.resize(1 if step < 2 else 3 if share < 0.75 else 2)
                pick, delay = chance.random(), chance.uniform(0, 1.5)
                victims = crew.at_work()
                if patient:
                    loop.wait_until(seconds=400)
                sending = threads.submit(send, loop, int(ends[step + 1]))
                victim = victims[int(pick * len(victims))]
                time.sleep(delay)
                if fault == "broker":
                    broker.kill()
                    broker.start()
                elif fault == "freeze":
                    crew.freeze(victim)
                else:
                    crew.kill(victim, wipe=fault == "wipe")
                recoveries.open_faults.append(time.time() + 0.5)  # beyond the victim's last report
                sending.result()
                say(f"seed {seed}, {step + 1}/{len(order)}: {fault}, {len(crew.workers)} workers")
            send(loop, None)
            status = loop.wait_until(lambda status: status["version"], seconds=300)
            crew.at_work()
            wait_for(lambda: watching.done() or not recoveries.open_faults, "all parts to work")
            time.sleep(1)
        finally:
            stopping.set()
            watching.result()
        assert outcome(status) == outcome(expected), f"seed {seed}: {status} is not {expected}"
        return {
            "events": sum(counts["read"] for counts in status["events"].values()),
            "examples, each sent once": check_one_history(loop),
            "versions, each whole": check_model_topic(loop),
            "versions that the bidder held": len(bidding.result()),
            "checkpoints restored": sum(w.said("restored checkpoint") for w in loop.workers),
            "stages fenced or cut off": sum(w.said("another worker took") for w in loop.workers),
            "faults recovered from": len(recoveries.seconds),
            "seconds until all were at work, median": round(np.median(recoveries.seconds)),
            "seconds until all were at work, most": round(max(recoveries.seconds)),
            "weights_sha256, as in the backtest": status["weights_sha256"],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--impressions", type=int, default=150_000)
    parser.add_argument("--patient", action="store_true", help="catch up before each fault")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = run(
            Path(folder), options.seed, LONG, options.impressions, patient=options.patient
        )
    for name, figure in (LONG | figures).items():
        print(f"{name}: {figure}")


if __name__ == "__main__":
    main()

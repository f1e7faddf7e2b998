"""How long a label takes to reach the weights, and a finished version a bidder, by the clock.

python -m benchmarks.latency [--rate N] [--seconds S] [--every 2h]

Made-up events of 24 fields are sent as they happen. One impression in ten is clicked, and one
click in four converts. The first seconds, in which the workers load their code, are left out.
"""

import argparse
import json
import random
import sys
import threading
import time

import numpy as np

from benchmarks.kafka_bench import kafka_bench
from bidloop.bidder import Model
from bidloop_contract.kafka.cluster import open_producer
from tests.support.live import Loop

WINDOW_S, REORDER_S, WARM_UP_S, TAIL_S = 2, 1, 25, 8
FIELDS = [f"field{number}" for number in range(23)]
TABLES = {
    "impressions": {"features": FIELDS},
    "clicks": {},
    "conversions": {},
    "join": {
        "click_window": f"{WINDOW_S}s",
        "reorder": f"{REORDER_S}s",
        "conversion_window": "20s",
        "grace": "2s",
    },
    "kafka": {"partitions": 2, "session_timeout": "30s"},
    "state": {"checkpoint_every": "5m"},
}


def send_traffic(kafka, rate, seconds):
    """Returns when each impression was sent."""
    producer, rng = open_producer(kafka, linger_ms=20), random.Random(0)
    rows = [{name: str(int(rng.paretovariate(0.5))) for name in FIELDS} for _ in range(5000)]

    def send(topic, id_, **fields):
        event = {"id": id_, "time": round(time.time() * 1000), **fields}
        producer.send(kafka.topic(topic), json.dumps(event).encode(), id_.encode())

    started, sent = time.time(), []
    while (now := time.time()) < started + seconds:
        if len(sent) > (now - started) * rate:
            time.sleep(0.01)
            continue
        id_ = f"auction-{len(sent) + 1}"
        sent.append(now)
        send("impressions", id_, campaign=str(len(sent) % 40), features=rng.choice(rows))
        if (luck := rng.random()) < 0.1:
            send("clicks", id_)
        if luck < 0.025:
            send("conversions", id_, value=20)
    producer.close()
    return np.array(sent)


def watch(model, seen, done):
    while not done.wait(0.01):
        if model.ready:
            seen.setdefault(model.version, time.time())


def measure(address, folder, rate, seconds, every):
    notes, seen, done = folder / "notes", {}, threading.Event()
    with Loop(address, folder, TABLES, publish={"every": every}) as loop:
        probe = [sys.executable, "-m", "benchmarks.probe", notes]
        for role in ("joiner", "learner", "publisher"):
            loop.start("--role", role, wrapper=probe).wait_until_it_says("is at work")
        with Model.follow(address, loop.kafka.prefix, cache=False, wait_s=0) as model:
            watcher = threading.Thread(target=watch, args=(model, seen, done), daemon=True)
            watcher.start()
            sent = send_traffic(loop.kafka, rate, WARM_UP_S + seconds + TAIL_S)
            time.sleep(3)
            done.set()
            watcher.join()
        for worker in loop.workers:
            assert worker.process.poll() is None, worker.text()
    lines = [line.split() for line in notes.read_text().splitlines()]
    at, clock = np.array([words[1:] for words in lines if words[0] == "clock"], float).T
    sent = sent[(sent > sent[0] + WARM_UP_S) & (sent < sent[0] + WARM_UP_S + seconds)]
    learned = np.append(at, np.inf)[clock.searchsorted((sent + WINDOW_S) * 1e6)]
    beyond = learned - sent - WINDOW_S - REORDER_S
    middle, p99, worst = np.percentile(beyond, [50, 99, 100], method="higher")
    print(
        f"{len(sent):,} impressions, {len(sent) / seconds:,.0f} a second. Beyond window and "
        f"reorder, a label takes {middle:.2f} s, {p99:.2f} at p99 and {worst:.2f} at most."
    )
    finished = {int(words[2]): float(words[1]) for words in lines if words[0] == "version"}
    ways = [f"{seen[n] - at:.2f}" for n, at in finished.items() if n in seen]
    if finished:
        print(f"{len(finished)} versions were finished. A bidder had them in {', '.join(ways)} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=1000, help="impressions a second")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--every", default="12s", help="a cut holds the learner up for a moment")
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options.rate, options.seconds, options.every)


if __name__ == "__main__":
    main()

"""A sound and a harmful canary on real Kafka, with nobody's help: python -m benchmarks.canary

A simulated bidder follows the model topic. The harm comes from a burst of false conversions on a
junk site, which the gate cannot see, since the labels agree with the candidate. The only worker
is killed in the middle of the first trial.
"""

import argparse
import json
import time

import numpy as np

from benchmarks.kafka_bench import kafka_bench
from bidloop.bidder import Model
from bidloop_contract.kafka.cluster import client_options, open_producer
from bidloop_contract.kafka.model_topic import ModelReader
from tests.support.live import SHORT_WINDOWS, Loop, event

CONVERTS = {"news": 0.5, "sport": 0.4, "junk": 0.02}
CLICKS, ORDER, AUCTIONS_A_SECOND = 0.4, 10.0, 600
CANARY = {"share": 0.3, "tolerance": 0.2, "shortest": "5s", "longest": "5m"}


class Traffic:
    def __init__(self, loop, model):
        self.loop, self.model, self.auctions = loop, model, 0
        self.random, self.producer = np.random.default_rng(0), open_producer(loop.kafka)

    def bid_for_a_second(self):
        ends = time.monotonic() + 1
        for site in self.random.choice(list(CONVERTS), AUCTIONS_A_SECOND).tolist():
            auction, bid, marks = self.new_id(), 1.0, {}
            if self.model.ready:
                assigned = self.model.assign(auction)
                bid, marks = worth(assigned, site) / 2, assigned.marks()
            if bid > self.random.lognormal(-0.7, 0.5):
                self.show(auction, site, CONVERTS[site], {"price": bid, **marks})
        time.sleep(max(ends - time.monotonic(), 0))

    def poison(self):
        for _ in range(4000):
            self.show(self.new_id(), "junk", 0.95, {})

    def show(self, auction, site, converts, fields):
        self.send("impressions", auction, features={"site": site}, **fields)
        if self.random.random() < CLICKS:
            self.send("clicks", auction)
            if self.random.random() < converts:
                self.send("conversions", auction, value=self.random.gamma(8, ORDER / 8))

    def send(self, table, auction, **fields):
        record = json.dumps(event(auction, **fields)).encode()
        self.producer.send(self.loop.kafka.topic(table), record, auction.encode())

    def new_id(self):
        self.auctions += 1
        return f"a{self.auctions}"


def worth(assigned, site):
    scores = assigned.score([{"site": site}])
    return 2.0 if scores.value is None else float(scores.expected_value[0])


def run_trials(broker, folder, say=print):
    """Each trial's record, with what its version took junk to be worth. The truth is 0.08."""
    tables = {"publish": {"every": "12s", "on_drift": False}, "canary": CANARY}
    with Loop(broker, folder, SHORT_WINDOWS, outage={"detect": False}, **tables) as loop:
        worker = loop.start()
        loop.wait_until(lambda status: status["parts"][-1]["worker"], caught_up=False)
        topic = loop.kafka.topic("models"), client_options(loop.kafka)
        with (
            Model.follow(broker, loop.kafka.prefix, cache=False, wait_s=0) as model,
            ModelReader(*topic) as reader,
        ):
            traffic, catalog, junk, began = Traffic(loop, model), reader.catalog, {}, {}
            trials, killed, poisoned, deadline = [], False, False, time.monotonic() + 500
            while not any(trial["junk"] > 0.5 for trial in trials):
                assert time.monotonic() < deadline, (loop.status(), worker.text()[-3000:])
                traffic.bid_for_a_second()
                reader.poll(0)
                for assigned in (model.assign(str(n)) for n in range(50) if model.ready):
                    junk[assigned.version] = worth(assigned, "junk")
                    began.setdefault(assigned.version, time.monotonic())
                if catalog.on_trial and catalog.on_trial.version in junk and not killed:
                    worker.kill()
                    worker, killed = loop.start(), True
                for trial in catalog.trials[len(trials) :]:
                    number, verdict = trial["version"], "promoted" * trial["promoted"]
                    trials.append(trial | {"junk": junk[number]})
                    say(
                        f"Version {number}, which values junk at {junk[number]:.2f}: "
                        f"{verdict or 'rolled back'} after {time.monotonic() - began[number]:.0f} s"
                        f", as {trial['reason']}"
                    )
                if not poisoned and any(trial["promoted"] for trial in trials):
                    traffic.poison()
                    poisoned = True
            traffic.bid_for_a_second()
            traffic.producer.close()
            return trials, {model.assign(str(n)).version for n in range(200)}


if __name__ == "__main__":
    with kafka_bench(argparse.ArgumentParser(description=__doc__)) as (_, address, folder):
        print("Versions now in use:", run_trials(address, folder)[1])

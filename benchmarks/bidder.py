"""The bidder's client: the cost of a call, swaps under load, idling, and a rollback.

It starts a Kafka broker and a publisher of its own, so it needs Java 17 and Maven.
"""

import multiprocessing
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from benchmarks.served_versions import BIDLOOP, Market, open_market, parser_with_market
from bidloop.bidder import Model
from bidloop.bidder.scoring.scorer import Scorer, onnxruntime
from bidloop.config import load_config
from bidloop_contract.models.manifest import Version
from streams.kafka.control import request_pin
from streams.kafka.model_writer import ModelWriter
from tests.support.kafka import Broker, wait_for
from tests.support.versions import ModelTopic, altered

CANDIDATES = 100
SWAP_EVERY_S = 0.3


def time_calls(calls: dict[str, Callable[[int], object]], count: int) -> dict[str, np.ndarray]:
    """Microseconds per call. The calls take turns, so that noise falls on all alike."""
    times = {name: array("d") for name in calls}
    for first in range(0, count, 100):
        for name, call in calls.items():
            for number in range(first, first + 100):
                start = time.perf_counter()
                call(number % 500)
                times[name].append(time.perf_counter() - start)
    return {name: np.array(seconds) * 1e6 for name, seconds in times.items()}


def describe(micros: np.ndarray) -> str:
    p50, p99, p999 = np.percentile(micros, [50, 99, 99.9])
    return f"p50 {p50:,.0f} µs, p99 {p99:,.0f} µs, p99.9 {p999:,.0f} µs, max {micros.max():,.0f} µs"


def measure_calls(market: Market) -> None:
    model, options = Model.load(market.folder / "out"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(market.versions[-1].onnx, options)
    auctions = [market.auction(number, CANDIDATES) for number in range(500)]
    encode, outputs = model.scorer.encoder.encode, model.manifest.outputs
    ones, manys = [encode([row]) for row in market.rows[:500]], [encode(*a) for a in auctions]
    times = time_calls(
        {
            "bare ONNX Runtime, 1 row": lambda n: session.run(outputs, ones[n]),
            "score, 1 row": lambda n: model.score([market.rows[n]]),
            "bare ONNX Runtime, 100 rows": lambda n: session.run(outputs, manys[n]),
            "score, 100 candidates": lambda n: model.score(auctions[n][0], shared=auctions[n][1]),
            "score, 100 whole rows": lambda n: model.score(market.rows[n : n + CANDIDATES]),
        },
        3000,
    )
    for name, micros in times.items():
        print(f"{name:<28} {describe(micros)}")
    ratio = np.median(times["score, 1 row"]) / np.median(times["bare ONNX Runtime, 1 row"])
    print(f"One row costs {ratio:.2f} times a bare call on ready tensors")


def publish(topic: ModelTopic, versions: list[Version], numbers: range) -> None:
    writer = ModelWriter(topic.name, topic.client)
    for number in numbers:
        writer.publish(altered(versions[number % len(versions)], version=number))
        time.sleep(SWAP_EVERY_S)
    writer.close()


def measure_swaps(market: Market, topic: ModelTopic, model: Model, swaps: int) -> None:
    ads, request = market.auction(0, CANDIDATES)
    request = {**request, "time": 1_767_571_200}
    scorers = map(Scorer, market.versions)
    right = [s.run(s.encoder.encode(ads, request)).p_click.tobytes() for s in scorers]
    assert len(set(right)) > 1, "the versions must differ, or a mix would pass unseen"
    seconds, resident = np.ones(2_000_000), {}  # touched now, so that it is not taken for growth

    def bid_while(going: Callable[[], bool]) -> tuple[np.ndarray, int]:
        calls = mixed = 0
        while going():
            start = time.perf_counter()
            scores = model.score(ads, shared=request)
            seconds[calls] = time.perf_counter() - start
            calls += 1
            mixed += scores.p_click.tobytes() != right[scores.version % len(right)]
            if scores.version not in resident:
                resident[scores.version] = psutil.Process().memory_info().rss / 1e6
        return seconds[:calls] * 1e6, mixed

    until = time.monotonic() + 10
    calm, _ = bid_while(lambda: time.monotonic() < until)
    arguments = (topic, market.versions, range(2, swaps + 2))
    publisher = multiprocessing.get_context("spawn").Process(target=publish, args=arguments)
    publisher.start()
    wait_for(lambda: model.version > 1, "the first swap")
    swapping, mixed = bid_while(publisher.is_alive)
    quarters = [np.median(part) for part in np.array_split(list(resident.values()), 4)]
    print(f"{'100 candidates, no swaps':<28} {describe(calm)}")
    print(f"{f'through {len(resident) - 1} swaps':<28} {describe(swapping)}")
    print(f"{len(swapping):,} calls, {mixed} answers that were not their version's")
    print(
        f"p99 grows {np.percentile(swapping, 99) / np.percentile(calm, 99):.2f} times (at most 2)"
    )
    print("Resident MB by quarter of the swaps:", ", ".join(f"{mb:.0f}" for mb in quarters))


def measure_idling(seconds: float = 20) -> None:
    start = time.process_time()
    time.sleep(seconds)
    print(f"Idle, it uses {(time.process_time() - start) / seconds:.2%} of a core (under 1%)")


def measure_rollbacks(topic: ModelTopic, model: Model, folder: Path) -> None:
    """From the request, through the control topic and a running publisher, to the swap."""
    config, newest = topic.write_config(folder), model.version
    kafka = load_config(config).kafka

    def roll_to(number: int) -> float:
        start = time.monotonic()
        request_pin(kafka, number)
        while model.version != number:
            assert time.monotonic() < start + 120, "the publisher does not answer"
            time.sleep(0.002)
        return time.monotonic() - start

    command = [*BIDLOOP, "run", config, "--role=publisher", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as publisher:
        try:
            wait_for(lambda: f"{topic.prefix}.control" in topic.all_names(), "the control topic")
            roll_to(newest - 1)  # waits for the publisher to start
            for what, steps in (("the previous", (0, 1)), ("an older", (2, 3, 4))):
                delays = []
                for turn in range(9):
                    time.sleep(1.5 + 0.11 * turn)  # so as to meet every phase of the polls
                    delays.append(roll_to(newest - steps[turn % len(steps)]))
                middle, worst = np.median(delays), max(delays)
                print(
                    f"Rollback to {what} version: median {middle:.2f} s, worst {worst:.2f} s (2 s)"
                )
        finally:
            publisher.terminate()


def main() -> None:
    parser = parser_with_market(__doc__)
    parser.add_argument("--swaps", type=int, default=200, help="with 0, only calls are measured")
    options = parser.parse_args()
    with open_market(options.keep) as market, tempfile.TemporaryDirectory() as scratch:
        measure_calls(market)
        if not options.swaps:
            return
        with Broker(Path(scratch, "kafka")) as broker:
            topic = ModelTopic(broker.address)
            publish(topic, market.versions, range(1, 2))
            with Model.follow(topic.broker, topic.prefix, cache=scratch) as model:
                measure_swaps(market, topic, model, options.swaps)
                measure_idling()
            topic = ModelTopic(broker.address)
            publish(topic, market.versions, range(1, 6))
            with Model.follow(topic.broker, topic.prefix, cache=scratch) as model:
                measure_rollbacks(topic, model, Path(scratch))


if __name__ == "__main__":
    main()

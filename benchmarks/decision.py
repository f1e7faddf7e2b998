"""What a whole decision and a sync cost on each ledger, beside another checkout's bidder.

Each bidder is a process, and they take turns, so that noise falls on all alike. All campaigns have
a frequency cap, which is the dearer case. `--hour` fills Valkey with an hour of bids instead.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.retrieval import campaigns_of, make_market
from bidloop import bidder as client

TURNS, CALLS = 20, 100


def new_bidder(ledger: str, campaigns: int):
    model, ads, requests = make_market(10 * campaigns)
    kind, _, place = ledger.partition(" ")
    store = getattr(client, kind)(*filter(None, [place]))
    settings = {"sample": requests[:32], "context": ["f0", "f1"], "sync_s": 1e6}
    bidder = client.Bidder(model, campaigns_of(ads, 10), store, **settings)
    bidder.reindex()
    bidder.sync()
    gc.freeze()
    return bidder, requests


def work(ledger: str, campaigns: int) -> None:
    """For each line that it reads, it prints the seconds that some decisions took."""
    bidder, requests = new_bidder(ledger, campaigns)
    routes, number = [client.Route("a", 0.1), client.Route("b", 0.05)], 0
    print(flush=True)
    for _ in range(TURNS):
        input()
        seconds = []
        for number in range(number + 1, number + 1 + CALLS):  # noqa: B020
            request = client.Request(str(number), requests[number], f"user {number % 500}", routes)
            began = time.perf_counter()
            decision = bidder.decide(request)
            seconds.append(time.perf_counter() - began)
            if decision:
                (bidder.lost if number % 3 else bidder.won)(decision.id)
        print(*seconds, flush=True)
    input()
    began = time.perf_counter()
    bidder.sync(time.time() + 61)  # by then, every campaign is due
    print(time.perf_counter() - began, flush=True)


def compare(setups: dict[str, tuple[Path, str]], campaigns: int) -> None:
    workers = {}
    for name, (checkout, ledger) in setups.items():
        command = [sys.executable, __file__, "--work", ledger, "--campaigns", str(campaigns)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers[name] = subprocess.Popen(
            command, env=os.environ | {"PYTHONPATH": str(checkout)}, **pipes
        )
        workers[name].stdout.readline()
    seconds = {name: [] for name in workers}
    for _ in range(TURNS + 1):
        for name, worker in workers.items():
            print(file=worker.stdin, flush=True)
            seconds[name] += map(float, worker.stdout.readline().split())
    first = np.median(next(iter(seconds.values()))[:-1])
    for name, (*decisions, sync) in seconds.items():
        median, tail = np.percentile(decisions, [50, 99])
        print(
            f"{campaigns:,} campaigns, {name}: {median * 1e3:.2f} ms ({median / first:.2f} times "
            f"the first), p99 {tail * 1e3:.2f} ms. A sync of all takes {sync:.2f} s"
        )


def fill(server, rate: int) -> None:
    """One real bid, and then copies of its record under other keys."""
    import valkey

    bidder, requests = new_bidder(f"ValkeyLedger {server.url}", 5)
    decision, store = (
        bidder.decide(client.Request("first", requests[0], "ann")),
        valkey.from_url(server.url),
    )
    record = store.get(*store.keys("*:bid:*"))
    copy = "for n = 1, ARGV[1] do redis.call('SET', ARGV[2] .. 1e6 + n, ARGV[3], 'EX', 21600) end"
    for second in range(3600):
        store.eval(copy, 0, rate, f"bidloop:bid:{second:09}", record)
    other = client.Bidder(client.Model(), bidder.campaigns, client.ValkeyLedger(server.url))
    other.sync(decision.time + 3600)
    print(
        f"{store.dbsize():,} keys take {store.info()['used_memory'] / 1e9:.1f} GB. Another bidder "
        f"is told of the first bid's win twice: {[bool(other.won('first')) for _ in range(2)]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--campaigns", type=int, nargs="+", default=[5, 10_000])
    parser.add_argument("--hour", type=int, metavar="BIDS_A_SECOND")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options, here = parser.parse_args(), Path(__file__).resolve().parents[1]
    if options.work:
        work(options.work, *options.campaigns)
        return
    from tests.support.valkey import Valkey  # an earlier checkout has none

    for campaigns in options.campaigns[: 1 if options.hour else None]:
        with tempfile.TemporaryDirectory() as folder, Valkey(folder) as server:
            earlier = {"earlier, on SQLite": (options.against, f"SqliteLedger {folder}/earlier")}
            setups = (earlier if options.against else {}) | {
                "in memory": (here, "MemoryLedger"),
                "on SQLite": (here, f"SqliteLedger {folder}/ledger"),
                "on Valkey": (here, f"ValkeyLedger {server.url}"),
            }
            fill(server, options.hour) if options.hour else compare(setups, campaigns)


if __name__ == "__main__":
    main()

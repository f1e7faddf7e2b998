"""`bidloop serve` with one worker on loopback: coalescing, a fixed rate, and overload.

At a fixed rate, a request's delay counts from when it was due, however late it could be sent.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import psutil
import uvloop

from benchmarks.served_versions import Market, open_market, parser_with_market
from tests.support.kafka import wait_for
from tests.support.server import serve_process

CONNECTIONS = 64


class Caller(asyncio.Protocol):
    """As little of an HTTP client as will do, so that the server is what runs out of time."""

    def __init__(self, answers: list[tuple[int, float]], free: Callable[["Caller"], None]) -> None:
        self.answers, self.free, self.buffer = answers, free, b""

    def connection_made(self, transport) -> None:
        self.transport = transport

    def send(self, request: bytes, due: float) -> None:
        self.due = due
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if self.buffer.endswith(b"}"):  # every body is a flat JSON object
            self.answers.append((int(self.buffer[9:12]), time.perf_counter() - self.due))
            self.buffer = b""
            self.free(self)


async def load(port: int, requests: list[bytes], seconds: float, connections: int, rate: float = 0):
    """Each answer's status and delay. Without a rate, a connection asks as soon as it is free."""
    loop, answers, idle, turn = asyncio.get_running_loop(), [], deque(), cycle(requests)
    free = idle.append if rate else lambda caller: caller.send(next(turn), time.perf_counter())
    callers = [
        (await loop.create_connection(lambda: Caller(answers, free), "127.0.0.1", port))[1]
        for _ in range(connections)
    ]
    for caller in callers:
        free(caller)
    start, sent = time.perf_counter(), 0
    while (now := time.perf_counter()) < start + seconds:
        while rate and idle and (due := start + sent / rate) <= now:
            idle.popleft().send(next(turn), due)
            sent += 1
        await asyncio.sleep(0 if rate else 0.1)  # a timer would be a millisecond late
    for caller in callers:
        caller.transport.abort()
    statuses, delays = np.array(answers).T
    return statuses, delays * 1000


def requests_of(market: Market, candidates: int) -> list[bytes]:
    bodies = [{"rows": [row]} for row in market.rows]
    if candidates > 1:
        auctions = (market.auction(number, candidates) for number in range(200))
        bodies = [{"rows": ads, "shared": request} for ads, request in auctions]
    head = b"POST /score HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%b"
    return [head % (len(body), body) for body in (json.dumps(b).encode() for b in bodies)]


@contextmanager
def server(market: Market, *options: str) -> Iterator[tuple[psutil.Process, int]]:
    with serve_process(market.folder / "out", *options) as (process, client):
        wait_for(lambda: client.ask("/v2/health/ready")[0] == 200, "the server")
        yield psutil.Process(process.pid), client.port


def capacity(process: psutil.Process, port: int, requests: list[bytes], connections: int):
    """Requests answered per second, and per second of the server's CPU time."""
    before = sum(process.cpu_times()[:2])
    served = (uvloop.run(load(port, requests, 2, connections))[0] == 200).sum()
    return served / 2, served / (sum(process.cpu_times()[:2]) - before)


def describe(delays_ms: np.ndarray) -> str:
    return "p50 {:.2f} ms, p99 {:.2f} ms".format(*np.percentile(delays_ms, [50, 99]))


def main() -> None:
    options = parser_with_market(__doc__).parse_args()
    with (
        open_market(options.keep) as market,
        server(market) as together,
        server(market, "--no-coalesce") as apart,
    ):
        rows, auctions = requests_of(market, 1), requests_of(market, 100)
        rounds = [[capacity(*s, rows, CONNECTIONS) for s in (together, apart)] for _ in range(5)]
        with_it, without = np.median(rounds, axis=0)
        for name, (wall, cpu) in (("With coalescing", with_it), ("Without", without)):
            print(f"{name:<16} {wall:,.0f} one-row requests a second, {cpu:,.0f} per CPU-second")
        print("Ratio: {:.2f}, and {:.2f} in CPU time".format(*with_it / without))

        for name, requests, rate in (
            ("1 row", rows, 2000),
            ("1 row", rows, 8000),
            ("100 candidates", auctions, 400),
        ):
            statuses, delays = uvloop.run(load(together[1], requests, 8, CONNECTIONS, rate))
            print(
                f"{name} at {rate:,}/s: {describe(delays)}, {(statuses != 200).mean():.1%} refused"
            )

        most, _ = capacity(*together, auctions, 8)
        print(f"It can answer {most:,.0f} requests of 100 candidates a second. Offered more:")
        for factor in (2, 4):
            statuses, delays = uvloop.run(load(together[1], auctions, 8, 512, factor * most))
            served = delays[statuses == 200]
            first, last = np.array_split(served, 2)
            print(
                f"{factor} times: {len(served) / 8:,.0f}/s served, {(statuses == 429).mean():.0%} "
                f"get 429; first half {describe(first)}; second half {describe(last)}"
            )


if __name__ == "__main__":
    main()

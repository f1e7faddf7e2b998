"""A bidder's memory, disk and look-up time with millions of profiles.

python -m benchmarks.profiles [--users N]

The profiles are those of 20,000 simulated users with five impressions each on average, repeated
under other pseudonyms. The peer is a dict that holds the same bytes.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from agents.profiler.stage import Profiler
from bidloop.bidder import Profiles
from bidloop.cli.console import print_table
from bidloop_contract.config.history import HistorySettings
from bidloop_contract.durations import DAY, SECOND
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from bidloop_contract.profiles.topic import ABOUT_KEY, About
from bidloop_contract.store import Store
from state.profiles import ProfileStore, user_keys
from streams.activity import Activity
from tests.support.live import folder_bytes

KEY = "a made-up key for the benchmark"
BATCH, LOOK_UPS = 20_000, 2000


def typical_profiles(folder: Path) -> list[bytes]:
    rng, count, now = np.random.default_rng(0), 5 * BATCH, round(time.time() * SECOND)
    visits = rng.lognormal(0, 1, BATCH)
    users = rng.choice(BATCH, count, p=visits / visits.sum()).astype(np.uint64) + 2
    campaigns = rng.integers(1, 41, count)
    acts, due = rng.choice(3, count, p=[0.92, 0.07, 0.01]), now - rng.integers(7 * DAY, size=count)
    activity = Activity.of(users, acts, due, campaign=campaigns, vertical=campaigns % 8 + 1)
    with Store(folder) as store:
        return list(
            Profiler(HistorySettings(), ProfileStore(store)).add(activity.sorted()).values()
        )


def microseconds(look_up, users: int) -> str:
    times = []
    for user in np.random.default_rng(users).integers(users, size=LOOK_UPS).tolist():
        started = time.thread_time()
        look_up(str(user))
        times.append((time.thread_time() - started) * 1e6)
    return "{:.0f} / {:.0f}".format(*np.percentile(times, [50, 99]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=10_000_000)
    total, pseudonyms, rows = parser.parse_args().users, Pseudonyms(KEY), []
    memory = psutil.Process().memory_info
    with tempfile.TemporaryDirectory() as scratch:
        typical = typical_profiles(Path(scratch, "typical"))
        (folder := Path(scratch, "held")).mkdir()
        before, values = memory().rss, itertools.cycle(typical)
        with Profiles(folder=folder, key=KEY) as held:
            about = About(key=pseudonyms.check, history={"vertical": "vertical"})
            held.take([(0, ABOUT_KEY, about.model_dump_json().encode())])
            ad = {"campaign": "shoes", "vertical": "fashion"}
            for end in range(BATCH, total + 1, BATCH):
                keys = user_keys(pseudonyms.of_all(b"%d" % n for n in range(end - BATCH, end)))
                held.take(zip(itertools.repeat(0), keys, values))
                if end in (total // 10, total // 2, total):
                    assert "history.views_7d" in held.get(end - 1).features(ad, {})
                    times = [
                        microseconds(look_up, end)
                        for look_up in (held.get, lambda user: held.get(user).features(ad, {}))
                    ]
                    used = f"{(memory().rss - before) >> 20}", f"{folder_bytes(folder) / end:.0f}"
                    rows.append([f"{end:,}", *used, *times])
    header = ["Profiles", "MiB of memory", "Bytes each on disk", "get, µs", "With features, µs"]
    print_table(header, rows)
    before = memory().rss
    peer = {n.to_bytes(8): next(values) + b"." for n in range(1_000_000)}
    size = np.mean([*map(len, typical)])
    print(f"Times are CPU, median / p99. On the topic, a profile is {size:.0f} bytes.")
    print(f"A dict takes {(memory().rss - before) >> 20} MiB for {len(peer):,}.")


if __name__ == "__main__":
    main()

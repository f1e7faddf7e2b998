"""How long a worker with a million clicks in open windows takes to work again.

python -m benchmarks.restart [--clicks N]

The time runs from the kill until new events have passed the joiners and the learner. It includes
the group's default session timeout of 10 s, and the start of the process.
"""

import argparse
import shutil
import time

from benchmarks.kafka_bench import kafka_bench
from bidloop.simulator import World, simulate
from bidloop_contract.durations import MINUTE, format_time
from tests.support.live import Loop, folder_bytes, outcome


def measure(address, folder, clicks):
    """The windows are filled by a backtest, which is quicker than sending every click."""
    world = World(click_rate=0.6, conversion_rate=0.05)
    config = simulate(
        world, folder / "logs", impressions=round(clicks * 1.8), days=3, fields=24, format="parquet"
    )
    tables = {
        "kafka": {"session_timeout": "10s"},
        "state": {"checkpoints": "checkpoints", "checkpoint_every": "5m", "start_from": "backtest"},
        "publish": {"every": "never"},
        "outage": {"detect": False},  # or it would hold the labels of the silence below
    }
    with Loop(address, folder, config, **tables) as loop:
        filled = loop.backtest()
        print(
            f"{filled['events']['click']['used']:,} simulated clicks of 24 fields in open windows"
        )
        worker = loop.start()
        assert outcome(loop.wait_until(seconds=900)) == outcome(filled)
        loop.wait_until(lambda s: all(part["checkpointed_at"] for part in s["parts"]))
        print(f"checkpoints: {folder_bytes(folder / 'checkpoints') >> 20} MiB")
        for step, fault in enumerate(["kill -9", "kill -9 and a lost disk", "SIGTERM"], 1):
            started = time.monotonic()
            worker.stop() if fault == "SIGTERM" else worker.kill()
            if "disk" in fault:
                shutil.rmtree(loop.config.state.dir)
            worker = loop.start()
            # Time alone closes buckets of stored clicks, from which the learner then learns.
            until, weights = filled["end"] + step * 20 * MINUTE, loop.status()["weights_sha256"]
            loop.set_watermark(until)
            loop.wait_until(lambda s, until=until: s["clock"] == format_time(until))
            seconds = time.monotonic() - started
            loop.wait_until(lambda s, old=weights: s["weights_sha256"] != old, seconds=20)
            print(f"{fault}: at work after {seconds:.1f} s, in {worker.memory() >> 20} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clicks", type=int, default=1_000_000)
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options.clicks)


if __name__ == "__main__":
    main()

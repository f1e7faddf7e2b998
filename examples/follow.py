"""A bidder that follows the model topic, and values a made-up request every few seconds.

python examples/follow.py --brokers 127.0.0.1:9092
"""

import argparse
import logging
import signal
import threading

from bidloop.bidder import Model


def value_a_request(model: Model) -> str:
    # A real bidder fills these from the bid request and its own ads, under the logs' names.
    request = {"country": "NZL", "device": "phone"}
    ads = [{"campaign": campaign} for campaign in ("shoes", "games", "travel")]

    scores = model.score(ads, shared=request)
    worth = scores.outputs.get("expected_value", next(iter(scores.outputs.values())))
    best = worth.argmax()
    figures = ", ".join(f"{name} {values[best]:.4g}" for name, values in scores.outputs.items())
    return f"version {scores.version} chooses {ads[best]['campaign']}: {figures}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default="127.0.0.1:9092", help="host:port, comma-separated")
    parser.add_argument("--prefix", default="bidloop")
    parser.add_argument("--cache", default=True, help="the folder for the last good version")
    parser.add_argument("--every", type=float, default=2.0, help="seconds between requests")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kafka").setLevel(logging.CRITICAL)

    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with Model.follow(options.brokers, options.prefix, cache=options.cache, wait_s=0) as model:
        while not stopping.wait(options.every):
            print(
                value_a_request(model) if model.ready else f"waiting: {model.problem}", flush=True
            )


if __name__ == "__main__":
    main()

"""A short list from 100,000 ads, against scoring them all.

In the simulator's market one list of ads is best for every request, which would prove nothing. So
this version is published from a factorisation machine with random factors over 24 fields, of which
six describe the ad.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import numpy as np

from agents.publisher.stage import Publisher
from agents.settings.features import FeatureSettings
from benchmarks.bidder import describe
from bidloop.bidder import Bidder, Campaign, MemoryLedger, Model, Request, Route
from bidloop_contract.events.kinds import FeatureNames
from tests.support.snapshots import Toy

FIELDS = (*(f"f{number}" for number in range(22)), "creative")
AD_FIELDS = ("campaign", *FIELDS[-5:])


def make_market(ad_count: int) -> tuple[Model, list[dict], list[dict]]:
    toy = Toy(names=FeatureNames(FIELDS), features=FeatureSettings(), factors=8, values=2000)
    with tempfile.TemporaryDirectory() as folder:
        Publisher(toy.plan).consider(toy.snapshot()).version.write(Path(folder))
        model = Model.load(folder)
    columns = dict(zip(model.manifest.categorical, toy.rows["categorical"].T, strict=True))

    def draw(names: list[str], count: int) -> list[dict]:
        cells = zip(*(toy.rng.choice(columns[name], count) for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in cells]

    requests = draw([name for name in columns if name not in AD_FIELDS], 3000)
    requests = [request | {"time": 3600 * at} for at, request in enumerate(requests)]
    return model, draw(list(AD_FIELDS), ad_count), requests


def campaigns_of(ads: list[dict], creatives: int) -> list[Campaign]:
    """Half aim at a CPA and half at a ROAS. All have a cap, and a third exclude some requests."""
    random, known = np.random.default_rng(0), sorted({ad["creative"] for ad in ads})
    return [
        Campaign(
            name=f"campaign {number}",
            **{"target_cpa": 5} if number % 2 else {"target_roas": 4},
            daily_budget=1e6,
            features={name: ad[name] for name in AD_FIELDS[1:-1]},
            creatives=random.choice([name for name in known if name], creatives, False).tolist(),
            exclude={} if number % 3 else {"region": [number % 7]},
            frequency_cap=3,
        )
        for number, ad in enumerate(ads[::creatives])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ads", type=int, default=100_000)
    parser.add_argument("--shortlist", type=int, default=40)
    options = parser.parse_args()
    model, ads, requests = make_market(options.ads)
    campaigns = campaigns_of(ads, creatives=10)
    ads = [ad for campaign in campaigns for ad in campaign.ads()]
    by_cpa = np.repeat([campaign.measure == "CPA" for campaign in campaigns], 10)
    worth = np.repeat([campaign.worth for campaign in campaigns], 10)
    settings = {"sample": requests[:32], "shortlist": options.shortlist, "context": ["f0", "f1"]}
    bidder = Bidder(model, campaigns, MemoryLedger(), sync_s=1e9, **settings)
    start = time.process_time()
    bidder.reindex()
    print(f"Indexing {len(ads):,} ads takes {time.process_time() - start:.0f} s of CPU")

    recalls, tops, start = [], [], time.process_time()
    for request in requests[100:120]:
        parts = [model.score(ads[at : at + 256], shared=request) for at in range(0, len(ads), 256)]
        conversions = np.concatenate([part.p_click * part.p_conversion for part in parts])
        revenue = np.concatenate([part.expected_value for part in parts])
        exact = worth * np.where(by_cpa, conversions, revenue)
        found = bidder.index.rank(request, weights=worth).ads
        recalls.append(np.mean(exact[found] >= np.sort(exact)[-10]))
        tops += np.argsort(exact)[-10:].tolist()
    each_ms = (time.process_time() - start) / len(recalls) * 1000
    error = np.std(recalls, ddof=1) / np.sqrt(len(recalls))
    fixed = np.sort(np.bincount(tops))[-options.shortlist :].sum() / len(tops)
    print(f"Scoring them all takes {each_ms:.0f} ms a request")
    print(f"The short list holds {np.mean(recalls):.1%} ± {error:.1%} of the top ten (95%)")
    print(f"The best single list for these same requests, in hindsight, holds {fixed:.1%}")

    bidder.sync()
    gc.freeze()  # as docs/bidding.md advises
    routes, clock, cpu = [Route("a", 0.1), Route("b", 0.05)], [], []
    for at, features in enumerate(requests[1000:]):
        request = Request(str(at), features | {"region": at % 7}, f"user {at % 500}", routes)
        began = time.perf_counter(), time.thread_time()
        decision = bidder.decide(request)
        clock.append((time.perf_counter() - began[0]) * 1e6)
        cpu.append((time.thread_time() - began[1]) * 1e6)
        (bidder.lost if at % 3 else bidder.won)(decision.id)
    print(f"A whole decision by the clock: {describe(np.array(clock))} (p99 under 5,000)")
    print(f"The same in CPU time: {describe(np.array(cpu))}")


if __name__ == "__main__":
    main()

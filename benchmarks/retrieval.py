"""A short list from 100,000 ads, against scoring them all.

In the simulator's market one list of ads is best for every request, which would prove nothing. So
this version is published from a factorisation machine with random factors over 24 fields, of which
six describe the ad.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from agents.feature_settings import FeatureSettings
from agents.publisher import Publisher
from benchmarks.bidder import describe
from bidloop.bidder import AdIndex, Model, Shader
from streams.frames import FeatureNames
from tests.support.cuts import Toy

FIELDS = tuple(f"f{number}" for number in range(23))
AD_FIELDS = ("campaign", *FIELDS[-5:])


def make_market(ad_count: int) -> tuple[Model, list[dict], list[dict]]:
    toy = Toy(names=FeatureNames(FIELDS), features=FeatureSettings(), factors=8, values=2000)
    with tempfile.TemporaryDirectory() as folder:
        Publisher(toy.plan).consider(toy.cut()).version.write(Path(folder))
        model = Model.load(folder)
    columns = dict(zip(model.manifest.categorical, toy.rows["categorical"].T, strict=True))

    def draw(names: list[str], count: int) -> list[dict]:
        cells = zip(*(toy.rng.choice(columns[name], count) for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in cells]

    requests = draw([name for name in columns if name not in AD_FIELDS], 3000)
    requests = [request | {"time": 3600 * at} for at, request in enumerate(requests)]
    return model, draw(list(AD_FIELDS), ad_count), requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ads", type=int, default=100_000)
    parser.add_argument("--shortlist", type=int, default=100)
    options = parser.parse_args()
    model, ads, requests = make_market(options.ads)
    start = time.process_time()
    index = AdIndex(model, ads, requests[:32], shortlist=options.shortlist)
    print(f"Indexing {len(ads):,} ads takes {time.process_time() - start:.0f} s of CPU")

    recalls, tops, start = [], [], time.process_time()
    for request in requests[100:130]:
        parts = (ads[at : at + 256] for at in range(0, len(ads), 256))
        exact = np.concatenate([model.score(p, shared=request).expected_value for p in parts])
        recalls.append(np.mean(exact[index.rank(request).ads] >= np.sort(exact)[-10]))
        tops += np.argsort(exact)[-10:].tolist()
    each_ms = (time.process_time() - start) / len(recalls) * 1000
    error = np.std(recalls, ddof=1) / np.sqrt(len(recalls))
    fixed = np.sort(np.bincount(tops))[-options.shortlist :].sum() / len(tops)
    print(f"Scoring them all takes {each_ms:.0f} ms a request")
    print(f"The short list holds {np.mean(recalls):.1%} ± {error:.1%} of the top ten (95%)")
    print(f"The best single list for these same requests, in hindsight, holds {fixed:.1%}")

    shader, weights, micros = Shader(), np.ones(len(ads), np.float32), []
    for at, request in enumerate(requests[1000:]):
        context, start = {"exchange": request["f0"]}, time.perf_counter()
        bid = shader.bid(context, float(index.rank(request, weights=weights).worth[0]))
        micros.append((time.perf_counter() - start) * 1e6)
        shader.learn(context, bid, won=at % 3 == 0)
    print(f"To shortlist, rank and shade: {describe(np.array(micros))} (p99 under 5,000)")


if __name__ == "__main__":
    main()

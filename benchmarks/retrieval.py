"""A short list from 100,000 ads, against scoring them all.

The simulated market has few creatives, so an ad here is a creative with four further fields drawn
at random, which makes nearly all of them different to the model.
"""

import time

import numpy as np

from benchmarks.bidder import describe
from benchmarks.served_versions import AD_FIELDS, open_market, parser_with_market
from bidloop.bidder import AdIndex, Model, Shader

FURTHER_FIELDS = ("placement", "field0", "field1", "field2")


def main() -> None:
    parser = parser_with_market(__doc__)
    parser.add_argument("--ads", type=int, default=100_000)
    parser.add_argument("--shortlist", type=int, default=100)
    options = parser.parse_args()
    with open_market(options.keep) as market:
        model, rows, random = (
            Model.load(market.folder / "out"),
            market.rows,
            np.random.default_rng(1),
        )
        choices = [list({tuple(row[name] for name in AD_FIELDS): 0 for row in rows})]
        choices += [list({(row[name],): 0 for row in rows}) for name in FURTHER_FIELDS]
        names = (*AD_FIELDS, *FURTHER_FIELDS)
        picks = random.integers([len(each) for each in choices], size=(options.ads, len(choices)))
        ads = [
            dict(zip(names, sum(map(list.__getitem__, choices, pick), ()), strict=True))
            for pick in picks.tolist()
        ]
        requests = [
            {name: value for name, value in row.items() if name not in names} | {"time": 3600 * at}
            for at, row in enumerate(rows)
        ]
        start = time.process_time()
        index = AdIndex(model, ads, requests[:32], shortlist=options.shortlist)
        print(f"Indexing {len(ads):,} ads takes {time.process_time() - start:.0f} s of CPU")

        recalls, tops, start = [], [], time.process_time()
        for request in requests[100:140]:
            parts = (ads[at : at + 256] for at in range(0, len(ads), 256))
            exact = np.concatenate([model.score(p, shared=request).expected_value for p in parts])
            recalls.append(np.mean(exact[index.rank(request).ads] >= np.sort(exact)[-10]))
            tops += np.argsort(exact)[-10:].tolist()
        each_ms = (time.process_time() - start) / len(recalls) * 1000
        error = np.std(recalls, ddof=1) / np.sqrt(len(recalls))
        print(f"Scoring them all takes {each_ms:.0f} ms a request")
        print(f"The short list holds {np.mean(recalls):.1%} ± {error:.1%} of the top ten (95%)")
        fixed = np.sort(np.bincount(tops))[-options.shortlist :].sum() / len(tops)
        print(f"The best single list for all these requests, in hindsight, holds {fixed:.1%}")

        shader, weights, micros = Shader(), np.ones(len(ads), np.float32), []
        for request in requests[1000:4000]:
            context, start = {"exchange": request["exchange"]}, time.perf_counter()
            bid = shader.bid(context, float(index.rank(request, weights=weights).worth[0]))
            micros.append((time.perf_counter() - start) * 1e6)
            shader.learn(context, bid, random.random() < 0.3)
        print(f"To shortlist, rank and shade: {describe(np.array(micros))} (p99 under 5,000)")


if __name__ == "__main__":
    main()

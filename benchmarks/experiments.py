"""The experiment report's error rates on simulated users, and uplift on the Hillstrom e-mails.

python -m benchmarks.experiments errors [--tests 1000]
python -m benchmarks.experiments guardrails [--tests 1000]
python -m benchmarks.experiments hillstrom FILE
"""

import argparse

import numpy as np
import polars as pl

from agents.publisher.guardrails import rule
from agents.settings.experiments import CanarySettings
from bidloop.experiments.findings import lift_of
from bidloop.experiments.qini import qini, top_shares
from bidloop.experiments.sequential import Cells, Moments
from online_models.uplift import UpliftLearner

LOOKS = 100
ORDERS = {
    "log-normal, sigma 1.5": (
        lambda random, n: random.lognormal(3, 1.5, n),
        np.exp(3 + 1.5**2 / 2),
    ),
    "Pareto, shape 1.5": (lambda random, n: 20 * (1 + random.pareto(1.5, n)), 60.0),
}
BUYS = 0.03


def looks_at(random, orders, shares, lift, covariate, users):
    """One test's report at each look. Cells after the first buy `lift` more often."""
    cell = random.choice(len(shares), users, p=shares)
    habit = random.gamma(0.25, 4, users) if covariate else np.ones(users)
    size = ORDERS[orders][0](random, users)
    rates = BUYS * habit * np.where(cell > 0, 1 + lift, 1), 4 * BUYS * habit
    values = np.column_stack([random.poisson(rate) * size for rate in rates])
    look, sums = np.arange(users) * LOOKS // users, []
    terms = np.column_stack([np.ones(users), values])
    bought = (values[:, 0] > 0) | (values[:, 1] > 0)
    for own in (cell == each for each in range(len(shares))):
        buyers = own & bought
        products = (terms[buyers, :, None] * terms[buyers, None, :]).reshape(-1, 9)
        by_look = [np.bincount(look[buyers], column, LOOKS) for column in products.T]
        by_look[0] = np.bincount(look[own], minlength=LOOKS)
        sums.append(np.cumsum(by_look, axis=1).T.reshape(LOOKS, 3, 3))
    for at in range(LOOKS):
        moments = {str(name): _moments(own[at]) for name, own in enumerate(sums)}
        cells = Cells(moments, ("revenue", "before"), "before" if covariate else None)
        yield cells, [lift_of(cells, name, "0", "revenue", 0.05) for name in list(moments)[1:]]


def _moments(sums):
    n = max(sums[0, 0], 1)
    mean = sums[0, 1:] / n
    return Moments(n, mean, (sums[1:, 1:] - n * np.outer(mean, mean)) / max(n - 1, 1))


def error_rates(tests, orders, shares, lift=0.0, covariate=False, users=50_000, seed=0):
    """The shares of tests in which, at any look: a verdict is given; the first cell's interval
    misses the truth; a plain t-test gives a verdict."""
    random, found = np.random.default_rng(seed), []
    truth = lift * BUYS * ORDERS[orders][1]
    for _ in range(tests):
        called = missed = plainly = False
        for cells, lifts in looks_at(random, orders, shares, lift, covariate, users):
            called |= any(each["verdict"] != "undecided" for each in lifts)
            missed |= not lifts[0]["low"] <= truth <= lifts[0]["high"]
            a, b = cells.moments["0"], cells.moments["1"]
            variance = a.covariance[0, 0] / a.n + b.covariance[0, 0] / b.n
            plainly |= (a.mean[0] - b.mean[0]) ** 2 > 1.96**2 * variance
        found.append((called, missed, plainly))
    return np.mean(found, axis=0)


def print_errors(tests):
    normal, pareto = ORDERS
    print("Orders | Split | Covariate | Planted | Ever a verdict | Always covered | Plain t-test")
    for case in (
        (normal, (0.5, 0.5), 0, False),
        (pareto, (0.5, 0.5), 0, False),
        (normal, (0.05, 0.95), 0, False),
        (pareto, (0.05, 0.95), 0, True),
        (normal, (0.25,) * 4, 0, True),
        (normal, (0.5, 0.5), 1, False),
        (pareto, (0.5, 0.5), 0.5, True),
        (normal, (0.05, 0.95), 0.5, False),
        (normal, (0.95, 0.05), 1, False),
    ):
        orders, shares, lift, covariate = case
        called, missed, plainly = error_rates(tests // 2 if lift else tests, *case)
        figures = f"{lift:+.0%} | {called:.1%} | {1 - missed:.1%} | {plainly:.1%}"
        print(f"{orders} | {shares} | {covariate} | {figures}", flush=True)


def canary_endings(tests, worth, conversions, seed=0):
    """The shares of 10% canaries that are rolled back, promoted early and promoted undecided,
    when revenue per cost is `worth` of the version in service's."""
    random, endings = np.random.default_rng(seed), []
    settings = CanarySettings(share=0.1, shortest="5us", longest="24us")
    for _ in range(tests):
        tally = {"control": {}, "canary": {}}
        for look in range(1, 25):
            for arm, share, factor in (("control", 0.9, 1), ("canary", 0.1, worth)):
                shown = random.poisson(2000 * share * conversions / 24)
                clicks = random.binomial(shown, 0.01)
                values = random.lognormal(3, 1, random.binomial(clicks, 0.05 * factor))
                new = {"impressions": shown, "priced": shown, "clicks": clicks}
                new |= {"spend": random.gamma(shown + 1e-9), "spend_squares": 2 * shown}
                new |= {"conversions": len(values), "valued": len(values)}
                new |= {"revenue": values.sum(), "revenue_squares": values @ values}
                tally[arm] = {key: tally[arm].get(key, 0) + new[key] for key in new}
            ruling = rule(tally, 0.1, settings, converts=True, ran_for=look)
            if ruling.promote is not None:
                break
        endings.append(ruling.promote * (1 + ruling.reason.startswith("undecided")))
    return np.bincount(endings, minlength=3) / tests


def print_guardrails(tests):
    print("Conversions | Revenue per cost | Rolled back | Promoted as sound | Promoted undecided")
    for conversions in (500, 5000, 50_000):
        for worth in (1, 0.8, 0.5):
            shares = " | ".join(f"{s:.1%}" for s in canary_endings(tests, worth, conversions))
            print(f"{conversions:,} | {worth} | {shares}", flush=True)


CATEGORICAL, NUMERIC = ["mens", "womens", "zip_code", "newbie", "channel"], ["recency", "history"]


def hillstrom_qinis(path, mail, outcome, splits):
    """By method, the Qini of each split: half of the customers teach, and the rest judge."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.linear_model import LogisticRegression, Ridge

    table = pl.read_csv(path, infer_schema_length=None)
    table = table.filter(pl.col("segment").is_in([mail, "No E-Mail"]))
    treated, y = (table["segment"] == mail).to_numpy(), table[outcome].to_numpy().astype(float)
    x = table.select(*CATEGORICAL, *NUMERIC).to_dummies(["zip_code", "channel"]).to_numpy()
    x = (x - x.mean(axis=0)) / x.std(axis=0)

    def columns(rows):
        return table[rows].select(*CATEGORICAL, *NUMERIC).to_dict(as_series=False)

    def ours(train, test):
        learner = UpliftLearner(CATEGORICAL, NUMERIC)
        learner.learn_many(columns(train), treated[train], y[train])
        return learner.model().effects(columns(test))

    def two_models(make):
        def effects(train, test):
            arms = [train[treated[train] == arm] for arm in (True, False)]
            models = [make().fit(x[rows], y[rows]) for rows in arms]
            if hasattr(models[0], "predict_proba"):
                return np.subtract(*(model.predict_proba(x[test])[:, 1] for model in models))
            return np.subtract(*(model.predict(x[test]) for model in models))

        return effects

    methods = {
        "bidloop": ours,
        "two linear models": two_models(Ridge if outcome == "spend" else LogisticRegression),
        "two boosted models": two_models(
            lambda: HistGradientBoostingRegressor(max_depth=3, learning_rate=0.05, max_iter=60)
        ),
        "random": lambda train, test: random.random(len(test)),
    }
    random, found = np.random.default_rng(0), {name: [] for name in methods}
    for _ in range(splits):
        train, test = np.array_split(random.permutation(len(table)), 2)
        for name, method in methods.items():
            found[name].append(qini(*top_shares(method(train, test)), treated[test], y[test])[0])
    return found


def print_hillstrom(path):
    print("Qini per 1,000 held-out customers: the mean of 20 splits ± one split's standard error")
    for mail in ("Womens E-Mail", "Mens E-Mail"):
        for outcome in ("visit", "spend"):
            for name, areas in hillstrom_qinis(path, mail, outcome, 20).items():
                value, error, _ = 1000 * np.mean(areas, axis=0)
                print(f"{mail} | {outcome} | {name} | {value:.2f} ± {error:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["errors", "guardrails", "hillstrom"])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--tests", type=int, default=1000)
    options = parser.parse_args()
    if options.what == "hillstrom":
        print_hillstrom(options.file or parser.error("hillstrom needs the FILE"))
    else:
        {"errors": print_errors, "guardrails": print_guardrails}[options.what](options.tests)

"""What content tells of creatives that have never run.

`headlines` replays Upworthy's tests. The last version before a test's week picks among its
headlines that have never run.
`photos` simulates clicks on real photos, and `time` is the CPU time to encode one creative.
"""

import argparse
import os
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import Ridge

import bidloop
from benchmarks.market import interval
from bidloop.bidder import Model
from bidloop_contract.durations import DAY
from streams.creatives.catalogue import Catalogue
from streams.creatives.settings import CreativeSettings
from tests.support.creatives import IMPRESSIONS, losses, market_rows
from tests.support.media import write_video

EVERY = "14d"
HAS_RIVALS = pl.len().over("test", "image_id") > 1


def headline_rows(arms, negatives, rng):
    """A test runs for a day of its week. `negatives` is the share of them that are kept."""
    for (week,), own in arms.group_by("week", maintain_order=True):
        clicks = own["clicks"].to_numpy()
        others = rng.binomial(own["impressions"].to_numpy() - clicks, negatives)
        arm = np.concatenate([np.arange(len(own)).repeat(count) for count in (clicks, others)])
        tests = own["test"].rank("dense").to_numpy()
        days = 6 * tests[arm] / tests.max() + rng.random(len(arm))
        monday = own["monday"][0].timestamp()
        rows = own.select("creative", campaign="test", image="image_id")[arm].with_columns(
            time=pl.Series((monday * 1e6 + days * DAY).astype(np.int64)).cast(pl.Datetime("us")),
            clicked=np.arange(len(arm)) < clicks.sum(),
        )
        yield week, rows.sort("time")


def lift(arms, scores, rng):
    """Over a random pick, with a bootstrap over the tests."""
    picks = (
        arms.with_columns(score=scores)
        .group_by("test", "image_id")
        .agg(
            picked=pl.col("rate").filter(pl.col("score") == pl.col("score").max()).mean(),
            random=pl.col("rate").mean(),
        )
    )
    sums = picks.group_by("test").agg(pl.col("picked", "random").sum()).sort("test").drop("test")
    drawn = sums.to_numpy()[rng.integers(len(sums), size=(2000, len(sums)))].sum(axis=1)
    low, high = np.quantile(drawn[:, 0] / drawn[:, 1] - 1, [0.025, 0.975])
    found = sums["picked"].sum() / sums["random"].sum() - 1
    return f"{found:+.1%} ({low:+.1%} to {high:+.1%}), in {len(picks)} choices"


def ridge_scores(arms, judged, vectors):
    """The peer: log click rates on the same vectors, both less their means within a test.

    It is fitted anew for each version's period. Whole tests are held out to choose its strength.
    """
    arms = arms.filter(HAS_RIVALS).with_columns(weight=1 / (0.05 + 1 / (pl.col("clicks") + 0.5)))
    x, weights = np.array([vectors[n] for n in arms["creative"]], float), arms["weight"].to_numpy()
    both = np.column_stack([x, np.log((arms["clicks"] + 0.5) / arms["impressions"])])
    groups = arms.select(pl.struct("test", "image_id").rank("dense") - 1).to_series().to_numpy()
    means = np.zeros((groups.max() + 1, both.shape[1]))
    np.add.at(means, groups, both * weights[:, None])
    both = (both - (means / np.bincount(groups, weights)[:, None])[groups]) * weights[
        :, None
    ] ** 0.5
    scores = []
    for (start,), own in judged.group_by(pl.col("monday").dt.truncate(EVERY), maintain_order=True):
        known = (arms["monday"] < start).to_numpy()
        x, y, held = both[known, :-1], both[known, -1], groups[known] % 4 == 0
        errors = {
            alpha: np.square(Ridge(alpha).fit(x[~held], y[~held]).predict(x[held]) - y[held]).sum()
            for alpha in (10, 30, 100, 300)
        }
        ridge = Ridge(min(errors, key=errors.get)).fit(x, y)
        scores += [*ridge.predict(np.array([vectors[n] for n in own["creative"]], float))]
    return scores


def served_scores(arms, judged, settings, folder, negatives):
    for week, rows in headline_rows(arms, negatives, np.random.default_rng(0)):
        rows.write_parquet(folder / f"{week}.parquet")
    log = {"files": [str(folder / "*.parquet")], "features": ["creative", "image"]}
    config = {"impressions": log | {"clicked": "clicked"}, "creatives": settings}
    result = bidloop.backtest(config | {"publish": {"every": EVERY, "on_drift": False, "keep": 99}})
    print(f"{result.summary['events']['impression']['used']:,} rows;", result.summary["creatives"])
    versions = pl.DataFrame(
        {"version": own["version"], "made": datetime.fromisoformat(own["time"])}
        for own in result.summary["versions"]
        if own["published"]
    )
    judged, scores = judged.join_asof(versions, left_on="monday", right_on="made"), []
    for (number,), own in judged.group_by("version", maintain_order=True):
        rows = own.select("creative", campaign="test", image="image_id").to_dicts()
        scores += [*Model.load(result.out / "models" / str(number)).score(rows).p_click]
    return scores


def headlines(options, folder, models):
    arms = pl.read_csv(options.data / "upworthy" / "headlines.csv").drop_nulls("headline")
    arms = arms.group_by("week", "test", "image_id", "headline").sum()
    arms = arms.sort("week", "test", "image_id", "headline").with_columns(
        creative=pl.format("h{}", pl.col("headline").rank("dense")),
        rate=pl.col("clicks") / pl.col("impressions"),
        monday=pl.format("{} 1", "week").str.to_datetime("%Y%W %u", time_zone="UTC"),
    )
    arms.select(id="creative", text="headline").unique().write_csv(folder / "creatives.csv")
    settings, rng = {"files": [str(folder / "creatives.csv")], **models}, np.random.default_rng(0)
    table = Catalogue(CreativeSettings(**settings)).read()
    vectors = dict(zip(table.ids, np.hstack([*table.blocks.values()]), strict=True))
    weeks = arms.unique("test")["week"]
    judged = arms.filter(
        pl.col("week") > weeks.quantile(0.3, "lower"),
        pl.col("week") == pl.col("week").min().over("creative"),
    ).filter(HAS_RIVALS)

    def show(name, scores):
        for share in (0.3, 0.5, 0.7):
            later = judged["week"] > weeks.quantile(share, "lower")
            found = lift(judged.filter(later), pl.Series(scores).filter(later), rng)
            print(f"{name}, on the last {1 - share:.0%} of the tests: {found}", flush=True)

    show("A ridge regression", ridge_scores(arms, judged, vectors))
    show("The version in service", served_scores(arms, judged, settings, folder, options.negatives))


def photos(options, folder, models):
    files = sorted((options.data / "grocery-images").glob("*/*.jpg"))
    classes = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    products = np.unique([file.name.split("_")[0] for file in files], return_inverse=True)[1]
    figures = {}
    for seed in options.seeds:
        rows = market_rows(classes, products, options.impressions, seed=seed)
        shuffled = [files[at] for at in np.random.default_rng(seed).permutation(len(files))]
        found = {}
        for name, images in (("none", None), ("their own photos", files), ("shuffled", shuffled)):
            config = {"impressions": IMPRESSIONS}
            if images:
                ids = [f"creative-{number}" for number in range(len(files))]
                pl.DataFrame({"id": ids, "image": map(str, images)}).write_csv(folder / "c.csv")
                config["creatives"] = {"files": [str(folder / "c.csv")], **models}
            result = bidloop.backtest(config, impressions=rows)
            for column in ("p_click", "served_p_click"):
                found[name, column] = own = np.array(losses(rows, result.predictions, column))
                figures.setdefault((name, column), []).append(own / found["none", column])
            print(seed, name, found[name, column], result.summary["creatives"], flush=True)
    print("| Against no content | | Log loss | Excess on a first day |")
    for (name, column), own in list(figures.items())[2:]:
        whole, first = np.array(own).T
        ratios = ", ".join(f"{ratio:.2f}" for ratio in first)
        print(f"| {name} | {column} | {interval(whole - 1, '+.3%')} | {ratios} |")


def encoding_time(options, folder, models):
    os.environ["HF_ASSETS_CACHE"] = str(folder)  # no vector is cached yet
    from streams.creatives.encoders import Encoder

    settings = CreativeSettings(files=["none"], **models)
    texts = pl.read_csv(options.data / "upworthy" / "headlines.csv")["headline"].unique()[:200]
    images = sorted((options.data / "grocery-images").glob("*/*.jpg"))[:50]
    videos = [write_video(folder / f"{n}.mp4", images[n:] * 5, (1280, 720)) for n in range(3)]
    text, image = Encoder(settings.text_model, "text"), Encoder(settings.image_model, "image")
    for name, encode, items in (
        ("headline", text.of_text, texts),
        ("photo", lambda path: image.of_file(path, "image"), images),
        ("video of 10 s", lambda path: image.of_file(path, "video"), videos),
    ):
        times = [time.perf_counter()]
        for item in items:
            encode(item)
            times.append(time.perf_counter())
        first, *others = np.diff(times)
        print(f"A {name}: {1000 * np.median(others):.0f} ms. The first took {first:.1f} s")


def main() -> None:
    parts = {"headlines": headlines, "photos": photos, "time": encoding_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="a folder with upworthy/ and grocery-images/")
    parser.add_argument("--negatives", type=float, default=1.0, help="the share to keep")
    parser.add_argument("--impressions", type=int, default=2_000_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--text-model")
    parser.add_argument("--image-model")
    options = parser.parse_args()
    models = {key: own for key, own in vars(options).items() if key.endswith("_model") and own}
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch), models)


if __name__ == "__main__":
    main()

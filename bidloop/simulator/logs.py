"""Writes a simulated market's logs, their config and the truth, a chunk at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from bidloop.simulator.apps import CHOICES, GOALS
from bidloop.simulator.campaigns import LEVELS
from bidloop.simulator.contexts import FEWEST_FIELDS, NUMBER, TAGS
from bidloop.simulator.delivery import Delivery
from bidloop.simulator.events import Player, to_millis
from bidloop.simulator.market import Market
from bidloop.simulator.world import WORLDS, World
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind

Format = Literal["csv", "parquet"]

CONFIG_FILE = "bidloop.toml"
TRUTH_FILE = "truth.parquet"
_HEADING = "# Simulated logs, written by bidloop."
_CHUNK = 100_000
_MOST_CAMPAIGN_DAYS = 500_000


def simulate(
    world: World | str,
    out: Path | str,
    *,
    impressions: int = 1_000_000,
    days: float = 14,
    seed: int = 0,
    fields: int | None = None,
    format: Format = "csv",
    progress: Callable[[float], None] | None = None,
) -> Path:
    """Write three logs, truth.parquet and bidloop.toml to `out`, and return the config's path.

    `world` is a World or a name in WORLDS. By default an impression has 12 categorical fields, a
    number and tags. With `fields` it has exactly that many categorical ones, counting campaign.
    """
    if isinstance(world, str):
        if world not in WORLDS:
            raise InputError(f'There is no world "{world}". Choose from {", ".join(WORLDS)}.')
        world = WORLDS[world]
    _check_size(world, impressions, days, seed, fields)
    if format not in ("csv", "parquet"):
        raise InputError(f'The format is "csv" or "parquet", not "{format}".')
    market = Market(world, days, fields, seed)
    if world.outage and world.outage.advertiser not in (
        None,
        *market.campaigns.names()["advertiser"],
    ):
        raise InputError(f'The outage is for "{world.outage.advertiser}", who is no advertiser.')
    folder = Path(out)
    try:
        _claim(folder, format)
        (folder / CONFIG_FILE).write_text(_config(market, format), "utf-8")
        _write_logs(market, folder, impressions, seed, format, progress)
    except OSError as error:
        raise InputError(f"{folder}: the logs cannot be written: {error.strerror}.") from None
    return folder / CONFIG_FILE


def _check_size(world: World, impressions: int, days: float, seed: int, fields: int | None) -> None:
    limits = [
        ("impressions", impressions, 1, 10**10),
        ("days", days, 0.01, min(365, _MOST_CAMPAIGN_DAYS // world.campaigns)),
        ("seed", seed, 0, 2**63),
        ("fields", fields, len(LEVELS) + FEWEST_FIELDS, 200),
    ]
    for name, value, least, most in limits:
        if value is not None and not least <= value <= most:
            raise InputError(f"The simulator's {name} must be from {least} to {most}, not {value}.")


def _claim(folder: Path, format: Format) -> None:
    """Real logs have the same names as ours, so only an earlier simulation is overwritten."""
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / CONFIG_FILE
    if config.exists() and config.read_bytes().startswith(_HEADING.encode()):
        return
    for name in (CONFIG_FILE, TRUTH_FILE, *(f"{kind}s.{format}" for kind in Kind)):
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} is not from a simulation and would be overwritten. "
                "Choose another folder."
            )


def _write_logs(
    market: Market,
    folder: Path,
    impressions: int,
    seed: int,
    format: Format,
    progress: Callable[[float], None] | None,
) -> None:
    player = Player(market, seed)
    end = int(to_millis(np.array(market.seconds)))
    deliveries = {kind: Delivery(kind, market.world, end) for kind in Kind}
    with ExitStack() as files:
        write = {kind: files.enter_context(_open(folder / f"{kind}s.{format}")) for kind in Kind}
        write_truth = files.enter_context(_open(folder / TRUTH_FILE))
        for first in range(0, impressions, _CHUNK):
            stop = min(first + _CHUNK, impressions)
            auction_rng, play_rng, *delivery_rngs = np.random.default_rng([seed, 2, first]).spawn(5)
            ranks = np.sort(auction_rng.uniform(first, stop, stop - first))
            auctions = market.draw(market.time_at(ranks / impressions), auction_rng)
            events = player.play(auctions, first, play_rng)
            write_truth(events.truth)
            now = int(events.truth["time"][-1]) if stop < impressions else None
            frames = events.impressions, events.clicks, events.conversions
            for kind, frame, rng in zip(Kind, frames, delivery_rngs, strict=True):
                deliveries[kind].send(frame, rng)
                write[kind](deliveries[kind].collect(now))
            if progress:
                progress(stop / impressions)


@contextmanager
def _open(path: Path) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yields a function that appends rows. Parquet gets typed times and tags, CSV plain ones."""
    with path.open("wb") as file, ExitStack() as stack:
        writer = None

        def append_csv(frame: pl.DataFrame) -> None:
            frame.write_csv(file, include_header=file.tell() == 0)

        def append_parquet(frame: pl.DataFrame) -> None:
            nonlocal writer
            times = [name for name in ("time", "received", "launched") if name in frame]
            frame = frame.with_columns((pl.col(times) * 1000).cast(pl.Datetime("us", "UTC")))
            if TAGS in frame:
                frame = frame.with_columns(pl.col(TAGS).replace("", None).str.split(","))
            table = frame.to_arrow()
            if writer is None:
                repetitive = [n for n, t in frame.schema.items() if t == pl.String and n != "id"]
                writer = pq.ParquetWriter(file, table.schema, use_dictionary=repetitive)
                stack.enter_context(writer)
            writer.write_table(table)

        yield append_csv if path.suffix == ".csv" else append_parquet


def _goals(market: Market) -> Iterator[str]:
    window = market.world.conversion_window.strip()
    if not market.apps:
        yield from ("", "[join]", f'conversion_window = "{window}"')
        yield from ['goal = "purchase"'] if market.world.named_events else []
        return
    yield GOALS.format(window=window).rstrip()
    for name, (goal, shorter) in zip(market.campaigns.names()["campaign"], cycle(CHOICES)):
        yield from ("", "[[campaigns]]", f'name = "{name}"', f'goal = "{goal}"')
        yield from [f'window = "{shorter}"'] if shorter else []


def _config(market: Market, format: Format) -> str:
    features = [*LEVELS[1:], *(field.name for field in market.fields)]
    lines = [
        _HEADING,
        "",
        "[impressions]",
        f'files = ["impressions.{format}"]',
        f"features = {json.dumps(features)}",
        *([f'numeric = ["{NUMBER}"]', f'multi_valued = ["{TAGS}"]'] if market.visitors else []),
        "",
        "[clicks]",
        f'files = ["clicks.{format}"]',
        "",
        "[conversions]",
        f'files = ["conversions.{format}"]',
        "",
        "[features]",
        'hierarchy = [["creative", "campaign", "advertiser", "vertical"]]',
        *_goals(market),
        *(["", "[history]"] if market.people else []),
    ]
    return "\n".join(lines) + "\n"

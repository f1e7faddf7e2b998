"""Small logs on disk, and what reading them gives."""

import csv
import io
import random
import tomllib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import polars as pl

from bidloop_contract.config.sources import Sources
from streams.files import open_logs

START = datetime(2024, 3, 20, tzinfo=UTC)

FUNNEL = """
[impressions]
files = ["impressions.*"]
features = ["site", "country"]
numeric = ["floor"]
multi_valued = ["tags"]
[clicks]
files = ["clicks.*"]
[conversions]
files = ["conversions.*"]
"""


def micros(moment):
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def funnel_rows(size=300, seed=0):
    """Made-up impressions, clicks and conversions, as typed rows by the name of their table."""
    draw = random.Random(seed)
    rows = {"impressions": [], "clicks": [], "conversions": []}
    for number in range(size):
        auction, time = f"a{number * 7919 % 100_003:x}", START + timedelta(seconds=number * 613)
        rows["impressions"].append(
            {
                "id": auction,
                "time": time,
                "campaign": draw.randrange(3) + 1,
                "site": draw.choice(["news", "café", 'the "post", daily', "a;b", "two\nlines"]),
                "country": draw.choice(["NA", "DE", "US", None]),
                "floor": draw.choice([0.25, 1.5, 1234.5, 3.0, None]),
                "tags": draw.choice([["x"], ["x", "y"], ["z", "y", "w"]]),
            }
        )
        if draw.random() < 0.4:
            time += timedelta(seconds=draw.randrange(1, 200))
            rows["clicks"].append({"id": auction, "time": time})
            if draw.random() < 0.4:
                time += timedelta(seconds=int(draw.expovariate(1 / 2000)) + 1)
                value = draw.choice([9.99, 1250.5, 20.0])
                rows["conversions"].append({"id": auction, "time": time, "value": value})
    return rows


def as_csv(rows, time=datetime.isoformat, number=str, header=str, **dialect):
    def cell(value):
        if isinstance(value, datetime):
            return time(value)
        if isinstance(value, list):
            return "|".join(value)
        return number(value) if isinstance(value, float) else value

    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerow(map(header, rows[0]))
    writer.writerows(map(cell, row.values()) for row in rows)
    return text.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_funnel(folder, rows=None, config=FUNNEL):
    """Returns the path of the config."""
    files = {f"{name}.csv": as_csv(part) for name, part in (rows or funnel_rows()).items()}
    write_files(folder, files | {"bidloop.toml": config})
    return folder / "bidloop.toml"


def sources_of(config, folder=None):
    return Sources.model_validate(tomllib.loads(config), context=folder and {"folder": folder})


@dataclass
class Read:
    frames: dict
    rejections: list
    warnings: list
    slices: list

    def column(self, kind, name):
        return self.frames[kind][name].to_list()

    def events(self):
        return {kind: filled(frame) for kind, frame in self.frames.items()}

    def problems(self):
        return [(r.position, r.problem) for r in self.rejections]


def filled(frame):
    """A frame's rows, each without what it lacks."""
    rows = frame.drop("position", strict=False).to_dicts()
    return [{k: v for k, v in row.items() if v not in (None, "")} for row in rows]


def read(folder, config, files=None, **options):
    """Write the files and read them, checking on the way what slices promise."""
    write_files(folder, files or {})
    logs = open_logs(sources_of(config, folder), folder / "scratch", **options)
    slices, parts, until = list(logs), {}, -1
    for piece in slices:
        for kind, frame in piece.frames.items():
            assert frame["received"].is_sorted()
            assert until < frame["received"][0] <= frame["received"][-1] <= piece.until
            parts.setdefault(kind, []).append(frame)
        assert piece.until is None or piece.until >= until
        until = until if piece.until is None else piece.until
    frames = {kind: pl.concat(frames, how="diagonal") for kind, frames in parts.items()}
    assert until == max(frame["received"][-1] for frame in frames.values())
    assert slices[-1].progress == 1
    return Read(frames, [r for piece in slices for r in piece.rejections], logs.warnings, slices)

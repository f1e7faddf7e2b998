"""What the serving benchmarks score: a backtest's versions, and rows from its simulated logs."""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bidloop_contract.models.manifest import Version

BIDLOOP = (sys.executable, "-m", "bidloop")
AD_FIELDS = ("campaign", "creative", "advertiser", "vertical")


@dataclass(frozen=True)
class Market:
    folder: Path
    versions: list[Version]
    rows: list[dict[str, str]]

    def auction(self, number: int, candidates: int) -> tuple[list[dict[str, str]], dict[str, str]]:
        """Some ads, and the request that they share."""
        rows = [self.rows[(number + at) % len(self.rows)] for at in range(candidates)]
        request = {name: value for name, value in rows[0].items() if name not in AD_FIELDS}
        return [{name: row[name] for name in AD_FIELDS} for row in rows], request


def parser_with_market(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--keep", type=Path, help="keep the logs and versions here, and reuse them")
    return parser


@contextmanager
def open_market(keep: Path | None) -> Iterator[Market]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        if not (folder / "out" / "summary.json").exists():
            size = ["--impressions=500000", "--days=2", "--fields=24", "--seed=1"]
            for command in (
                ["simulate", "--out", folder, *size],
                ["backtest", folder / "bidloop.toml", "--out", folder / "out"],
            ):
                subprocess.run([*BIDLOOP, *command], check=True, stdout=subprocess.DEVNULL)
        newest = sorted((folder / "out" / "models").iterdir(), key=lambda path: int(path.name))[-3:]
        versions = [Version.read(path) for path in newest]
        manifest = versions[-1].manifest
        with (folder / "impressions.csv").open() as file:
            logged = islice(csv.DictReader(file), 5000)
            rows = [{name: row[name] for name in manifest.categorical} for row in logged]
        size_mb = len(versions[-1].onnx) / 1e6
        print(f"A version of {size_mb:.1f} MB with {len(manifest.categorical)} fields, simulated")
        yield Market(folder, versions, rows)

"""bidloop models"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bidloop.cli.commands import apply
from bidloop_contract.errors import InputError

if TYPE_CHECKING:
    from bidloop_contract.config.kafka import KafkaSettings
    from bidloop_contract.kafka.model_topic import Catalog, ModelReader
    from bidloop_contract.models.manifest import Version

_PATH = click.Path(path_type=Path)
_CONFIG = click.argument("config", type=_PATH)
_WAIT = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=15.0,
    show_default=True,
    help="Seconds to wait for the publisher.",
)


@click.group()
def command() -> None:
    """List, fetch, roll back, promote and verify models."""


@command.command("list")
@_CONFIG
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def list_versions(config: Path, as_json: bool) -> None:
    """The versions on the model topic, and the candidates that the gate held."""
    from bidloop.cli.console import print_table

    with _topic(config) as (_, reader):
        catalog = reader.catalog
    versions = [_describe(catalog, n) for n in sorted({*catalog.manifests, *catalog.unreadable})]
    if as_json:
        service = {"current": catalog.current, "pinned": catalog.pinned}
        service |= {"canary": catalog.on_trial.version if catalog.on_trial else None}
        click.echo(json.dumps({**service, "versions": versions, "held": catalog.held}, indent=2))
    elif versions or catalog.held:
        rows = [(v["version"], v["trained_until"], v["state"], v["reason"]) for v in versions]
        rows += [(None, held.get("time"), "held", held.get("reason")) for held in catalog.held]
        cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
        cells.sort(key=lambda row: row[1])
        print_table(("Version", "Trained until", "State", "Reason"), cells, left=4)
    else:
        click.echo("No version has been published yet.")


@command.command()
@_CONFIG
@click.option("--out", type=_PATH, required=True, help="The folder to write to.")
@click.option("--version", "number", type=int, help="By default, the current one.")
def get(config: Path, out: Path, number: int | None) -> None:
    """Write a version's model.onnx and manifest.json."""
    with _topic(config) as (_, reader):
        number = reader.catalog.current if number is None else number
        if number is None:
            raise InputError(
                "No version has been published yet. `bidloop status` says how far it is."
            )
        version = _fetch(reader, number)
    cells = {"experiment": reader.catalog.experiment}
    version = replace(version, manifest=version.manifest.model_copy(update=cells))
    try:
        version.write(out)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Change --out.") from None
    click.echo(f"Wrote version {number} to {out}")


@command.command()
@_CONFIG
@click.option("--to", "number", type=int, help="By default, the one in service before this one.")
@_WAIT
def rollback(config: Path, number: int | None, wait: float) -> None:
    """Put an earlier version in service, and pin it until `unpin`.

    While a canary is on trial, it is the canary that goes: the current version is pinned.
    """
    with _topic(config) as (kafka, reader):
        if number is None and reader.catalog.on_trial:
            number = reader.catalog.current
        number = reader.catalog.previous if number is None else number
        if number is None:
            raise InputError(f"No earlier version that was in service is left. {_on_offer(reader)}")
        _check_whole(reader, number)
        _pin(kafka, reader, number, wait)
    click.echo(f"Version {number} is in service, and stays until `bidloop models unpin`.")


@command.command()
@_CONFIG
@_WAIT
def unpin(config: Path, wait: float) -> None:
    """Let new versions into service again."""
    with _topic(config) as (kafka, reader):
        _pin(kafka, reader, None, wait)
    current = reader.catalog.current
    click.echo("No version is pinned." + (f" Version {current} is in service." if current else ""))


@command.command()
@_CONFIG
@click.argument("name")
@apply.DRY_RUN
@apply.WAIT
def promote(config: Path, name: str, dry_run: bool, wait: float) -> None:
    """Make a challenger the model in service.

    Bidders get it with the next candidate that passes the gate.
    """
    from bidloop.changes import promoting, running_changes

    apply.apply(
        config,
        lambda _, cluster: promoting(running_changes(cluster)[-1].tables, name),
        dry_run,
        wait,
    )
    if not dry_run:
        click.echo(
            f"Move the keys of [challengers.{name}] to [model] and [features] in your config, or "
            "the next `bidloop apply` takes them back."
        )


@command.command()
@click.argument("folder", type=_PATH)
def probes(folder: Path) -> None:
    """Print rows, as JSON lines, that try out a scorer of your own."""
    from bidloop.bidder import Model
    from bidloop.versions.verification import probe_rows

    for row in probe_rows(Model.load(folder).manifest):
        click.echo(json.dumps(row))


@command.command()
@click.argument("folder", type=_PATH)
@click.argument("answers", type=_PATH, required=False)
@click.option("--rows", type=_PATH, help="The rows that were scored. By default, the probes.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    default=1e-6,
    show_default=True,
    help="The largest difference allowed: absolute up to 1, relative above.",
)
def verify(folder: Path, answers: Path | None, rows: Path | None, tolerance: float) -> None:
    """Check the version in FOLDER, and another scorer's ANSWERS against it.

    ANSWERS has a JSON object on a line for each row, such as {"p_click": 0.01, "value": 9.5}.
    The exit status is 1 if they disagree.
    """
    from bidloop.bidder import Model
    from bidloop.cli.console import print_table
    from bidloop.versions.verification import compare_answers

    model = Model.load(folder)
    if answers is None:
        if rows:
            raise InputError("--rows needs the file of ANSWERS too.")
        click.echo(f"Version {model.version} has its checksum and reproduces its example rows.")
        return
    found = compare_answers(model, answers, rows, tolerance)
    print_table(
        ("Output", "Rows off", "Largest difference", "On line", "Yours", "Ours"),
        [
            (
                name,
                f"{d.off:,}",
                f"{d.largest:.1e}",
                str(d.line),
                f"{d.theirs:.9g}",
                f"{d.ours:.9g}",
            )
            for name, d in found.differences.items()
        ],
    )
    verb = "agree" if found.agree else "do not agree"
    click.echo(f"{found.rows:,} rows {verb} with version {model.version} within {tolerance:g}.")
    sys.exit(0 if found.agree else 1)


@contextmanager
def _topic(config: Path) -> Iterator[tuple["KafkaSettings", "ModelReader"]]:
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import TIMEOUT_MS, client_options, explained
    from bidloop_contract.kafka.model_topic import ModelReader

    kafka = load_config(config).kafka
    topic, client = kafka.topic("models"), client_options(kafka)
    with explained(kafka), ModelReader(topic, client, TIMEOUT_MS / 1000) as reader:
        reader.catch_up()
        yield kafka, reader


def _describe(catalog: "Catalog", number: int) -> dict[str, Any]:
    manifest = catalog.manifests.get(number)
    trial = next((each for each in catalog.trials if each.get("version") == number), None)
    reason = manifest.gate.get("reason") if manifest else catalog.unreadable[number]
    if not catalog.is_whole(number):
        state = "incomplete" if manifest else "unreadable"
    elif number == catalog.current:
        state = "current, pinned" if number == catalog.pinned else "current"
    elif catalog.on_trial and number == catalog.on_trial.version:
        state = f"canary, {catalog.on_trial.share * 100:g}%"
    elif number in catalog.service.served:
        state = "previous" if number == catalog.previous else "earlier"
    elif number < catalog.service.rolled_back_below:
        state = "rolled back"
    else:
        state = "waiting for unpin" if catalog.pinned else "never served"
    return {
        "version": number,
        "state": state,
        "trained_until": manifest and manifest.trained_until,
        "sha256": manifest and manifest.sha256,
        "reason": f"as a canary, {trial.get('reason')}" if trial else reason,
        "gate": manifest and manifest.gate,
        "trial": trial,
    }


def _on_offer(reader: "ModelReader") -> str:
    whole = filter(reader.catalog.is_whole, sorted(reader.catalog.manifests))
    return f"Versions on the model topic: {', '.join(map(str, whole)) or 'none'}."


def _check_whole(reader: "ModelReader", number: int) -> None:
    if not reader.catalog.is_whole(number):
        why = reader.catalog.unreadable.get(number, "it is not on the model topic")
        raise InputError(f"Version {number} cannot be used: {why}. {_on_offer(reader)}")


def _fetch(reader: "ModelReader", number: int) -> "Version":
    _check_whole(reader, number)
    try:
        return reader.fetch(number)
    except InputError as error:
        raise InputError(f"Version {number} cannot be used: {error}.") from None


def _pin(kafka: "KafkaSettings", reader: "ModelReader", number: int | None, wait: float) -> None:
    """Only the publisher moves `current`, so ask it, and watch the topic for the outcome."""
    from streams.kafka.control import request_pin

    request_pin(kafka, number)
    catalog, deadline = reader.catalog, time.monotonic() + wait
    while catalog.pinned != number or catalog.service.served[-1:] not in ([], [catalog.current]):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"the request is recorded, but no publisher has applied it within {wait:g} s, so "
                f"bidders still have version {catalog.current}. It applies when one runs: see "
                "`bidloop status`."
            )
        reader.poll(0.1)

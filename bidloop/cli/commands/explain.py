"""`bidloop explain`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from bidloop_contract.errors import InputError


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("row", nargs=-1)
@click.option("--version", "number", type=int, help="By default, the current or latest one.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(source: Path, row: tuple[str, ...], number: int | None, as_json: bool) -> None:
    """Show what each field adds to one prediction.

    SOURCE is the folder of a version or a backtest, or a config, to read its model topic.
    ROW is pairs such as campaign=spring tags=news,sport, or one JSON object, or - to read that
    from standard input. A field left out is missing, and the time is now unless given.
    """
    given = parse_row(row)

    from bidloop.bidder import RowError
    from bidloop.cli.console import warn
    from bidloop.versions.explanation import explain, unused_keys
    from bidloop.versions.stored_versions import open_version

    scorer, model = open_version(source, number)
    for sentence in unused_keys(scorer.manifest, given):
        warn(sentence)
    try:
        explanation = explain(scorer, model, given)
    except RowError as error:
        raise InputError(f"In the row, {error}.") from None
    if as_json:
        click.echo(json.dumps(explanation, indent=2))
    else:
        _print(explanation)


def parse_row(words: tuple[str, ...]) -> dict[str, Any]:
    if words == ("-",) or (len(words) == 1 and words[0].lstrip().startswith("{")):
        try:
            row = json.loads(sys.stdin.buffer.read() if words == ("-",) else words[0])
        except (ValueError, RecursionError) as error:
            raise InputError(f"The row is not JSON: {error}.") from None
        if not isinstance(row, dict):
            raise InputError('The row must be one JSON object, such as {"campaign": "spring"}.')
        return row
    pairs: dict[str, Any] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise InputError(f'"{word}" is no pair. Write the row like campaign=spring site=a.com.')
        if name in pairs:
            raise InputError(f'"{name}" is given twice. Join its values with commas.')
        pairs[name] = int(value) if name == "time" and value.isdecimal() else value
    return pairs


def _print(explanation: dict[str, Any]) -> None:
    """A table for the plain outputs, and one for each goal."""
    by_goal: dict[str, list[str]] = {}
    for name in sorted(explanation["prediction"], key=lambda name: "." in name):
        by_goal.setdefault(name.partition(".")[2], []).append(name)
    if len(by_goal[""]) == 2:  # the product of one head is that head
        by_goal[""].remove("expected_value")
    for goal, outputs in by_goal.items():
        title = f"\nGoal {goal}" if goal else f"Version {explanation['version']}"
        _print_outputs(explanation, title, outputs)


def _print_outputs(explanation: dict[str, Any], title: str, outputs: list[str]) -> None:
    from bidloop.cli.console import print_table

    def figures(values: dict[str, float], sign: str = "") -> list[str]:
        places = (_decimals(explanation["prediction"][name]) for name in outputs)
        return [f"{values[n]:{sign}.{p}f}" for n, p in zip(outputs, places, strict=True)]

    rows = [["The average row", "", *figures(explanation["average"])]]
    for field in explanation["fields"]:
        value = "(missing)" if field["value"] == "" else field["value"] or ""
        note = "" if field["known"] else " (new or rare)"
        rows.append([field["field"], (value + note).strip(), *figures(field["adds"], "+")])
        if "content_adds" in field:
            rows.append(["", "of which by its content", *figures(field["content_adds"], "+")])
    rows.append(["This row", "", *figures(explanation["prediction"])])
    print_table([title, "", *(name.partition(".")[0] for name in outputs)], rows, left=2)


def _decimals(prediction: float) -> int:
    """Enough for four digits of the prediction."""
    return max(0, 3 - int(f"{prediction:e}".partition("e")[2]))

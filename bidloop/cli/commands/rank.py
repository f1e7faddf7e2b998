"""`bidloop rank`."""

import json
from pathlib import Path

import click

from bidloop.cli.commands.explain import parse_row
from bidloop_contract.errors import InputError
from bidloop_contract.models.outputs import EXPECTED_VALUE


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("drafts", type=click.Path(path_type=Path))
@click.argument("row", nargs=-1)
@click.option("--version", "number", type=int, help="By default, the current or latest one.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def command(
    source: Path, drafts: Path, row: tuple[str, ...], number: int | None, as_json: bool
) -> None:
    """Rank draft creatives by their content, before they run.

    SOURCE is the folder of a version or a backtest, or a config, to read its model topic.
    DRAFTS is a table like the catalogue. ROW is pairs such as campaign=spring country=FR.
    A field left out is that of the average auction.
    """
    given = parse_row(row)

    from bidloop.bidder import RowError
    from bidloop.bidder.scoring.gaps import unwatched
    from bidloop.cli.console import print_table, warn
    from bidloop.versions.drafts import rank_drafts
    from bidloop.versions.explanation import unused_keys
    from bidloop.versions.stored_versions import open_version

    scorer, model = open_version(source, number)
    try:
        with unwatched():
            ranked, problems = rank_drafts(scorer, model, drafts, given)
    except RowError as error:
        raise InputError(f"In the row, {error}.") from None
    for sentence in (*unused_keys(scorer.manifest, given), *problems):
        warn(sentence)
    if as_json:
        click.echo(json.dumps(ranked, indent=2))
        return
    outputs = [name for name in ranked[0] if name != "id" and "." not in name]
    mean = sum(own[EXPECTED_VALUE] for own in ranked) / len(ranked)
    print_table(
        ["Draft", *outputs, "Against their mean"],
        [
            [
                own["id"],
                *(f"{own[n]:.4g}" for n in outputs),
                f"{own[EXPECTED_VALUE] / mean - 1:+.1%}",
            ]
            for own in ranked
        ],
    )

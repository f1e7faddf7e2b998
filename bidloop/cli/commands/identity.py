"""`bidloop identity`."""

from pathlib import Path

import click


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The CSV file.")
@click.option("--live", is_flag=True, help="The service's links, and not those of the logs.")
def command(config_path: Path, out: Path, live: bool) -> None:
    """Write which devices are one person's, by their pseudonyms."""
    import polars as pl

    from bidloop.audiences.forgotten import replace_file
    from bidloop.audiences.people import linked, read_people
    from bidloop.cli.console import print_table, warn
    from bidloop.config import load_config
    from bidloop_contract.profiles.pseudonyms import Pseudonyms

    config = load_config(config_path)
    if config.identity:
        Pseudonyms.from_environment()  # a throwaway's pseudonyms would be nobody's
    people, checked = read_people(config, live=live or not config.has_files())
    people = linked(people)
    rows = (f"u{d:016x},p{person:016x},{sure:.2f}" for d, person, sure, _ in people.iter_rows())
    replace_file(out, "\n".join(["pseudonym,person,confidence", *rows, ""]))

    # Of a person's devices, all but the surest came by a link.
    links = people.sort("confidence", descending=True).filter(~pl.col("person").is_first_distinct())
    counts = links["confidence"].value_counts().sort("confidence", descending=True).iter_rows()
    print_table(["Confidence", "Links"], [[f"{sure:.2f}", f"{count:,}"] for sure, count in counts])
    click.echo(f"\n{len(people):,} devices of {people['person'].n_unique():,} people are in {out}.")
    if (precision := checked.get("precision")) is not None:
        checks = f"By {checked['checks']:,} checks against logins"
        share = "{:.0%} ({:.0%} to {:.0%})".format(precision, *checked["interval"])
        click.echo(f"{checks}, {share} of the links by signals are right.")
    elif (people["confidence"] < 1).any():
        warn(
            "Too few logins have checked the links by signals. Their confidence is a simulation's."
        )

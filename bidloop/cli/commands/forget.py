"""`bidloop forget`."""

import sys
from pathlib import Path

import click

from bidloop_contract.errors import InputError

_USERS_TO_A_RECORD = 20_000


@click.command()
@click.argument("users", metavar="[CONFIG] USER...", nargs=-1, required=True)
@click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    help="The config, if it is not the first argument.  [default: bidloop.toml]",
)
@click.option("--offline", is_flag=True, help="There is no live service: leave Kafka alone.")
def command(users: tuple[str, ...], config_path: Path | None, offline: bool) -> None:
    """Erase users' profiles and links, and build none for them again.

    With [identity], USER can also be a login, and the other devices of its login go too.
    With - for USER it reads ids from standard input, one to a line, which keeps them out of the
    shell's history. docs/privacy.md says what remains, and for how long.
    """
    import polars as pl

    from agents.joiner.privacy import pseudonyms_of
    from bidloop.audiences.audience_files import remove_from_audiences
    from bidloop.audiences.forgotten import note_forgotten
    from bidloop.audiences.people import read_people
    from bidloop.audiences.population import history_of
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import Cluster, explained
    from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
    from streams.decoding.cells import read_id
    from streams.kafka.control import Forget, read_control, send_command

    if config_path is None and users[0].endswith(".toml"):
        config_path, users = Path(users[0]), users[1:]
    config = load_config(config_path or Path("bidloop.toml"))
    folder = config.forgotten_folder() or history_of(config).audiences
    pseudonyms = Pseudonyms.from_environment()
    if users == ("-",):
        lines = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").splitlines()
        users = tuple(filter(None, map(str.strip, lines)))
    if not users:
        raise InputError("Name a user to forget.")
    ids, problems = read_id(pl.Series([u.encode(errors="replace").decode() for u in users]))
    for row in [*problems, *ids.is_null().arg_true()]:
        raise InputError(
            f"User {row + 1} {problems.get(row, 'is empty or zeroed')}. Nothing was done."
        )
    forgotten = sorted(set(pseudonyms_of(ids.to_frame("user"), pseudonyms).tolist()))
    if config.identity and (config.has_files() or not offline):
        people = read_people(config, live=not offline)[0].filter(pl.col("login") > 0)
        named = pl.col("device", "login").is_in(pl.Series(forgotten, dtype=pl.UInt64).implode())
        gone = people.filter(pl.any_horizontal(named).any().over("login"))
        forgotten = sorted({*forgotten, *gone["device"], *gone["login"]})

    if not offline:
        with explained(config.kafka), Cluster(config.kafka) as cluster:
            metadata = read_control(cluster).metadata
            theirs = metadata and metadata.fingerprint.get("history.key")
            if theirs and theirs != config.plan().fingerprint()["history.key"]:
                raise InputError(f"The service has another {KEY_VARIABLE}. Nothing was done.")
            for start in range(0, len(forgotten), _USERS_TO_A_RECORD):
                part = forgotten[start : start + _USERS_TO_A_RECORD]
                send_command(config.kafka, Forget(users=[f"{user:016x}" for user in part]))
    note_forgotten(folder, pseudonyms, forgotten)
    changed = remove_from_audiences(folder, set(forgotten))
    click.echo(f"Users forgotten: {len(forgotten):,}. Audiences changed: {len(changed):,}.")
    if not offline:
        click.echo("`bidloop status` has caught up once the profilers have erased them.", err=True)

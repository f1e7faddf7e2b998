"""`bidloop rewind`."""

from pathlib import Path

import click

from bidloop.cli.time_option import Moment


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option("--to", required=True, type=Moment(), help="When the bad data began to arrive (UTC).")
@click.option(
    "--skip-until", type=Moment(), help='Learn nothing from --to until this time, or "now".'
)
def command(config_path: Path, to: int, skip_until: int | None) -> None:
    """Take the learner back to before bad data.

    It restores a checkpoint from before --to and learns everything since then again, except what
    --skip-until leaves out. Without that option, it undoes the skips of earlier rewinds from --to
    on. Bidders keep their version until the next is published: `bidloop models rollback` acts at
    once.
    """
    from bidloop.config import load_config
    from bidloop_contract.durations import format_time
    from bidloop_contract.errors import InputError
    from bidloop_contract.kafka.cluster import Cluster, explained
    from streams.kafka.control import Rewind, read_control, send_command
    from streams.kafka.reports import LearnerReport, read_report

    kafka = load_config(config_path).kafka
    if skip_until is not None and skip_until <= to:
        raise InputError("--skip-until must be later than --to.")
    with explained(kafka), Cluster(kafka) as cluster:
        control, learner = read_control(cluster), read_report(cluster, LearnerReport)
        if learner is None or learner.clock is None:
            raise InputError("The learner has learned nothing yet, so there is nothing to rewind.")
        if learner.generation < control.generation:
            raise InputError(
                "The learner has yet to take up the last rewind. See `bidloop status`."
            )
        if to > learner.clock:
            raise InputError(
                f"--to is later than the learner's clock, {format_time(learner.clock)}."
            )
        starts = [
            at
            for _, at in sorted(cluster.starts(cluster.partitions(kafka.topic("examples"))).items())
        ]
        usable = [
            clock
            for clock, offsets in learner.rewind_points
            if all(offset >= start for offset, start in zip(offsets, starts, strict=True))
        ]
        from_nothing = not any(starts) and control.metadata and control.metadata.backtest is None
        if not from_nothing and not any(clock < to for clock in usable):
            earliest = (
                f"Choose a time after {format_time(min(usable))}, or" if usable else "Instead,"
            )
            raise InputError(
                f"No checkpoint from before {format_time(to)} is left whose examples Kafka still "
                f"holds. {earliest} backtest your logs and start a new service from that."
            )
        send_command(kafka, Rewind(to=to, skip_until=skip_until))
    skipped = "" if skip_until is None else f", skipping until {format_time(skip_until)}"
    click.echo(
        f"Generation {control.generation + 1}: the learner goes back to {format_time(to)}{skipped}."
        " `bidloop status` shows when it has caught up."
    )

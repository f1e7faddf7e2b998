"""A comparison, as one table."""

import click

from bidloop.cli.console import print_table
from bidloop.report import figures
from bidloop.report.scorecard import Json

_TITLES = {"click": "Click", "conversion": "Conversion"}


def print_comparison(comparison: Json) -> None:
    entries = comparison["entries"]
    heads = [head for head in _TITLES if entries[0][head]]
    with_delay = comparison["window"] is not None
    header = ["Model", *(["Delay"] if with_delay else [])]
    left = len(header)
    header += [f"{_TITLES[head]}\nlog loss" for head in heads]
    header += [f"{_TITLES[heads[-1]]}\nratio", "AUC"]
    rows = [_row(entry, entries[0], heads, with_delay) for entry in entries]
    print_table(header, rows, left)

    click.echo()
    for head in heads:
        own = entries[0][head]
        positives = figures.counted(own["actual"], head)
        rows_of = figures.counted(own["rows"], "impression" if head == "click" else "click")
        within = f" within {comparison['window']}" if head == "conversion" and with_delay else ""
        click.echo(f"Judged on the same {rows_of}, with {positives}{within}.")
    if comparison["window"] != comparison["configured_window"]:
        click.echo(
            f"The logs are too short for {comparison['configured_window']}, so every method was "
            f"given a window of {comparison['window']}."
        )
    click.echo("Log losses are against the first row, with paired 95% intervals: lower is")
    click.echo("better, and * marks a difference beyond chance. Ratio is predicted over actual.")
    if any(entry["delay"] == "oracle" for entry in entries):
        click.echo("The oracle looks ahead: it is a bound, not a choice.")


def _row(entry: Json, first: Json, heads: list[str], with_delay: bool) -> list[str]:
    cells = [entry["model"], *([entry["delay"] or figures.NONE] if with_delay else [])]
    for head in heads:
        if entry is first:
            cells.append(figures.digits(first[head]["log_loss"]))
        else:
            cells.append(_against(entry[head], first[head]) if entry[head] else figures.NONE)
    own = entry[heads[-1]] or {}
    return [*cells, figures.ratio(own.get("ratio")), figures.digits(own.get("auc"), 3)]


def _against(own: Json, first: Json) -> str:
    if not own["margin"] and not own["difference"]:
        return "same"
    difference, margin = (own[key] / first["log_loss"] for key in ("difference", "margin"))
    return f"{'* ' if abs(difference) > margin else ''}{difference:+.2%} ±{100 * margin:.2f}"

"""Findings as tables, for the terminal and for a page with no scripts and nothing to fetch."""

from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from bidloop.cli.console import print_table
from bidloop.experiments.findings import Findings, Json
from bidloop.report import charts, figures
from bidloop.report.tables import Table

_VISIBLE = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)], "\ufffd")
_MONEY = {"irpm": "iRPM", "roas": "ROAS", "cpa": "CPA"}


def tables(found: Findings) -> Iterator[tuple[str, Table]]:
    cells, sure = found.cells, f"{1 - found.alpha:.4%}".rstrip("0%").rstrip(".") + "%"
    lifts = [
        [name, cell["verdict"], figures.count(cell["n"]), _digits(cell["mean"])]
        + ([""] if name == found.control else [_span(cell | {"value": cell["lift"]})])
        for name, cell in cells.items()
    ]
    header = ["Cell", "Verdict", "Users", "Mean", f"Lift ({sure} interval)"]
    yield f"{found.outcome} per user, against {found.control}", Table(header, lifts, 2)
    bought = {name: cell for name, cell in cells.items() if cell.get("impressions")}
    if caused := {name: cell for name, cell in bought.items() if cell["irpm"] or cell["cpa"]}:
        rows = [[name, *(_span(cell[key]) for key in _MONEY)] for name, cell in caused.items()]
        yield "Incremental: what the ads caused", Table(["Cell", *_MONEY.values()], rows)
    if bought:
        rows = [
            [name, figures.count(cell["impressions"]), _digits(cell["spend"])]
            + [_span(cell[f"attributed_{key}"]) for key in ("roas", "cpa")]
            for name, cell in bought.items()
        ]
        header = ["Cell", "Impressions", "Spend", "ROAS", "CPA"]
        yield "Attributed: what followed an ad", Table(header, rows)
    per_user = f"{found.outcome} per user"
    differences = [
        [f"{name} − {cell['versus']['cell']}", title, each["verdict"], _span(each)]
        for name, cell in cells.items()
        for key, title in ({"lift": per_user} | _MONEY).items()
        if (each := cell.get("versus", {}).get(key))
    ]
    differences += [
        [f"{e['factor']} {e['level']} − {e['against']}", per_user, e["verdict"], _span(e)]
        for e in found.more.get("effects", ())
    ]
    if differences:
        yield "Differences", Table(["Between", "In", "Verdict", "Difference"], differences, 3)
    rows = [
        [name, each["verdict"], ", ".join(list(each["drivers"])[:3]), _span(each["qini"])]
        for name, each in _uplifts(found)
    ]
    if rows:
        header = ["Cell", "Against random", "Effect varies most by", "Qini"]
        yield "Uplift, on users that it had not seen", Table(header, rows, 3)


def notes(found: Findings) -> Iterator[str]:
    yield "The intervals hold however often you look."
    if len(found.cells) > 2:
        yield "Verdicts allow for the number of cells, so they need a little more than an interval."
    if (arrived := found.more.get("arrived", 1)) < 0.995:
        yield (
            f"{figures.percent(arrived)} of the ads' conversions have arrived. iRPM, ROAS and CPA "
            "allow for the rest."
        )
    removed = max(each.get("variance_removed", 0) for each in (found.more, *found.cells.values()))
    if removed >= 0.005:
        yield f"Earlier behaviour removed {figures.percent(removed)} of the variance."


def print_findings(found: Findings) -> None:
    for title, table in tables(found):
        print("".join(c if c.isprintable() else "?" for c in title))
        print_table(table.header, table.rows, table.left)
        print()
    print(" ".join(notes(found)))


def write_page(found: Findings, path: Path) -> None:
    folders = [Path(__file__).parent, Path(charts.__file__).parent / "templates"]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("experiment.html").render(
        found=found,
        tables=tables(found),
        notes=notes(found),
        curves=[_qini_chart(name, each, found.outcome) for name, each in _uplifts(found)],
    )
    path.write_text(page.translate(_VISIBLE), "utf-8", errors="replace")


def _uplifts(found: Findings) -> list[tuple[str, Json]]:
    holders = {"with ads": found.more} if found.more else found.cells
    return [(name, each["uplift"]) for name, each in holders.items() if each.get("uplift")]


def _qini_chart(name: str, uplift: Json, outcome: str) -> Markup:
    curve = uplift["curve"]
    points = [charts.Point(at / (len(curve) - 1), gain) for at, gain in enumerate(curve)]
    return charts.chart(
        f"Qini curve: {name}",
        charts.linear_axis("Users treated, the most promising first", [0, 1], "{:.0%}".format),
        charts.linear_axis(f"{outcome} gained, per user of the whole", curve, "{:.3g}".format),
        [
            charts.Series("by uplift", "first", points),
            charts.Series("at random", "guide", [points[0], points[-1]]),
        ],
    )


def _digits(value: float | None) -> str:
    return "∞" if value is None else figures.digits(value).replace("-", "−")


def _span(figure: Json | None) -> str:
    if figure is None:
        return figures.NONE
    return "{} ({} to {})".format(*(_digits(figure[key]) for key in ("value", "low", "high")))

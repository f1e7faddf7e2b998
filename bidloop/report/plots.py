"""The report's charts, each drawn from one part of the metrics."""

from collections.abc import Sequence

from markupsafe import Markup

from bidloop.report import figures
from bidloop.report.charts import (
    Axis,
    Point,
    Series,
    chart,
    linear_axis,
    log_axis,
    strip,
    time_axis,
)
from bidloop.report.scorecard import INCUMBENT, Json
from online_models.metrics import Calibration

_PRESENT = "your present model"
EARNED = {"revenue": "revenue", "first_value": "first-order revenue", "conversions": "conversions"}


def deciles(head: Json) -> Markup:
    def point(group: Json) -> Point:
        rows = group["rows"]
        tally = Calibration(rows, group["predicted"], group["actual"])
        spread = [bound / rows for bound in tally.actual_interval()]
        return Point(tally.predicted / rows, tally.actual / rows, _tally(group), spread)

    models = [
        Series(name, style, [*map(point, own["deciles"])], joined=False)
        for name, style, own in _models(head)
    ]
    points = [point for series in models for point in series.points]
    values = [value for point in points for value in (point.x, point.y)]
    actual = "actual rate" if all(point.y for point in points) else "actual rate; 0 is on the axis"
    x, y = (log_axis(title, values, _percent) for title in ("Predicted rate", actual))
    perfect = Series("", "guide", [Point(x.low, x.low), Point(x.high, x.high)])
    return chart("Calibration by decile", x, y, [perfect, *models])


def _models(head: Json) -> list[tuple[str, str, Json]]:
    """Each with its name and style. Alone, ours needs no name."""
    if "deciles" not in head.get(INCUMBENT, {}):
        return [("", "first", head)]
    return [(_PRESENT, "fourth", head[INCUMBENT]), ("bidloop", "first", head)]


def over_time(head: Json, timed: bool) -> list[Markup]:
    """Calibration, log loss, and the two areas under a curve."""
    first, last, step = head["first"], head["last"], head["period_length"]
    x = time_axis(first, last)
    if not timed:
        x = Axis(
            "Position in the log", first, max(last, first + 1), [(first, "start"), (last, "end")]
        )

    def series(name: str, style: str, key: str, own: Json = head) -> Series:
        points = [
            Point(
                (max(period["start"], first) + min(period["start"] + step, last)) / 2,
                period[key],
                "" if style == "guide" else f"{figures.digits(period[key])}; {_tally(period)}",
                period["ratio_interval"] if key == "ratio" else None,
            )
            for period in own["periods"]
            if period[key] is not None
        ]
        return Series(name, style, points)

    def draw(title: str, unit: str, *all_series: Series) -> Markup:
        values = [point.y for each in all_series for point in each.points]
        return chart(title, x, linear_axis(unit, values or [0, 1], _plain), all_series)

    ratios = [series(name, style, "ratio", own) for name, style, own in _models(head)]
    points = [point for each in ratios for point in each.points]
    reaches = [min(end, 2.0) for point in points for end in point.spread or ()]
    shown = [0.8, 1.2, *reaches, *(point.y for point in points)]
    *present, _ = _models(head)
    ratio_axis = linear_axis("predicted / actual", shown, _plain)
    perfect = Series("", "guide", [Point(x.low, 1), Point(x.high, 1)])
    return [
        chart("Calibration over time", x, ratio_axis, [perfect, *ratios]),
        draw(
            "Log loss over time",
            "lower is better",
            series("bidloop", "first", "log_loss"),
            *(series(name, style, "log_loss", own) for name, style, own in present),
            series("the period’s own average rate", "guide", "constant_log_loss"),
        ),
        draw(
            "Ranking over time",
            "higher is better",
            series("AUC", "first", "auc"),
            *(series(f"AUC of {name}", style, "auc", own) for name, style, own in present),
            series("PR-AUC", "second", "pr_auc"),
        ),
    ]


def delay_curves(delay: Json, parent: str) -> Markup:
    edges = [edge["edge"] for edge in delay["edges"]]

    def series(name: str, style: str, shares: Sequence[float]) -> Series:
        points = [
            Point(position, share / shares[-1], f"{figures.percent(share)} of {parent}s by {edge}")
            for position, (edge, share) in enumerate(zip(edges, shares, strict=True))
        ]
        return Series(name, style, points)

    styles = ("second thin", "third thin", "fourth thin", "fifth thin")
    curves = [
        series(campaign["name"], style, campaign["converted_by"])
        for campaign, style in zip(delay["campaigns"], styles, strict=False)
    ]
    curves.append(
        series(f"all {parent}s", "first", [edge["converted_by"] for edge in delay["edges"]])
    )
    ticks = list(enumerate(edges))[:: len(edges) // 10 + 1]
    x = Axis(f"Time since the {parent}", -0.25, len(edges) - 0.75, ticks)
    y = linear_axis(f"share of the conversions within {edges[-1]}", [0, 1], _percent)
    return chart("How soon conversions arrive", x, y, curves)


def earnings(ranking: Json) -> Markup:
    def series(name: str, style: str, key: str) -> Series:
        return Series(name, style, list(map(Point, ranking["shares"], ranking[key])))

    curves = [series("by expected value", "first", "expected_value")]
    if "click_rate" in ranking:
        curves.append(series("by click rate", "second", "click_rate"))
    curves.append(series("at random", "guide", "shares"))
    x = linear_axis("Share of the traffic bought, best first", [0, 1], _percent)
    y = linear_axis(f"share of all {EARNED[ranking['earned']]}", [0, 1], _percent)
    return chart("What each ranking earns", x, y, curves)


def cuts(records: Sequence[Json]) -> Markup:
    marks = [
        (
            figures.micros(record["time"]),
            *(("unsure", 1.0) if record["version"] is None else ("good", 0.5)),
        )
        for record in records
    ]
    x = time_axis(marks[0][0], marks[-1][0])
    return strip("Candidates over time. The tall ones were held.", x, marks)


def _tally(group: Json) -> str:
    predicted, actual, rows = (figures.count(group[key]) for key in ("predicted", "actual", "rows"))
    return f"{predicted} predicted and {actual} actual in {rows} rows"


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _plain(value: float) -> str:
    return f"{value:.4g}"

"""Charts as inline SVG. Colours come from the page's styles, and all text is escaped."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from markupsafe import Markup

from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND, to_datetime

_WIDTH, _HEIGHT = 460, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 438, 10, 198
_TIME_STEPS = (SECOND, 10 * SECOND, MINUTE, 10 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR)
_WIDEST_RATIO = 2


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies. One beyond an end lies at that end."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    note: str = ""
    """Shown on hover. A point without one gets no dot."""
    spread: Sequence[float] | None = None


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    points: Sequence[Point]
    joined: bool = True


def linear_axis(title: str, values: Sequence[float], write: Callable[[float], str]) -> Axis:
    low, high = min(values), max(values)
    if high - low <= 1e-3 * abs(high):
        margin = 0.05 * abs(high) or 1
        low, high = low - margin * (low != 0), high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(n * power for n in (1, 2, 5, 10, 20) if n * power >= (high - low) / 5.01)
    marks = [
        n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    ]
    return Axis(title, marks[0], marks[-1], [(mark, write(mark)) for mark in marks])


def log_axis(title: str, values: Sequence[float], write: Callable[[float], str]) -> Axis:
    positive = [value for value in values if value > 0] or [1.0]
    low, high = min(positive) / 1.25, max(positive) * 1.25
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    choices = [
        [n * 10.0**power for power in powers for n in steps if low <= n * 10.0**power <= high]
        for steps in (range(1, 10), (1, 2, 5), (1, 3), (1,))
    ]
    marks = next((each for each in choices if len(each) <= 7), choices[-1][::3])
    return Axis(title, low, high, [(mark, write(mark)) for mark in marks], log=True)


def time_axis(first: int, last: int) -> Axis:
    last = max(last, first + SECOND)
    least = (last - first) / 6
    days = (DAY * n * 10**power for power in count() for n in (1, 2, 5))
    step = next((step for step in _TIME_STEPS if step >= least), 0) or next(
        step for step in days if step >= least
    )
    finest = "%H:%M" if step >= MINUTE else "%H:%M:%S"
    daily = "%b %Y" if step > 50 * DAY else "%d %b"
    ticks = [
        (
            time,
            f"{to_datetime(time):{finest}}"
            if time % DAY
            else f"{to_datetime(time):{daily}}".lstrip("0"),
        )
        for time in range(-(-first // step) * step, last + 1, step)
    ]
    return Axis("Scored at (UTC)", first, last, ticks)


def chart(title: str, x: Axis, y: Axis, series: Sequence[Series]) -> Markup:
    """A figure with its title and, where series are named, a legend."""

    def across(value: float) -> float:
        return round(_LEFT + x.share(value) * (_RIGHT - _LEFT), 1)

    def up(value: float) -> float:
        return round(_BOTTOM - y.share(value) * (_BOTTOM - _TOP), 1)

    def marks() -> Iterator[Markup]:
        for value, label in y.ticks:
            yield _line("grid", _LEFT, up(value), _RIGHT, up(value))
            yield _text(label, _LEFT - 6, up(value) + 4, "end")
        for value, label in x.ticks:
            yield _line("grid", across(value), _BOTTOM, across(value), _BOTTOM + 4)
            yield _text(label, across(value), _BOTTOM + 17, "middle")
        yield _line("axis", _LEFT, _BOTTOM, _RIGHT, _BOTTOM)
        yield _text(x.title, (_LEFT + _RIGHT) / 2, _HEIGHT - 5, "middle")
        for each in series:
            yield Markup('<g class="{}">').format(each.style)
            if each.joined:
                path = " ".join(f"{across(point.x)},{up(point.y)}" for point in each.points)
                yield Markup('<polyline points="{}"/>').format(path)
            for point in each.points:
                if point.spread:
                    low, high = map(up, point.spread)
                    yield _line("spread", across(point.x), low, across(point.x), high)
                if point.note:
                    yield Markup('<circle cx="{}" cy="{}" r="3"><title>{}</title></circle>').format(
                        across(point.x), up(point.y), point.note
                    )
            yield Markup("</g>")

    legend = Markup("").join(
        Markup('<li class="{}"><bdi>{}</bdi></li>').format(each.style, each.name)
        for each in series
        if each.name
    )
    return Markup(
        "<figure><figcaption>{title}<small>{unit}</small></figcaption>"
        '<svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">{marks}</svg>'
        '<ul class="legend">{legend}</ul></figure>'
    ).format(
        title=title,
        unit=y.title,
        width=_WIDTH,
        height=_HEIGHT,
        marks=Markup("").join(marks()),
        legend=legend,
    )


def ratio_bar(value: float | None, bounds: Sequence[float] | None) -> Markup:
    """A ratio and its interval against 1, from half to double, for a table's row."""
    if value is None or bounds is None:
        return Markup("")
    scale = Axis("", 1 / _WIDEST_RATIO, _WIDEST_RATIO, (), log=True)
    low, dot, high = (
        round(5 + 150 * scale.share(each), 1) for each in (bounds[0], value, bounds[1])
    )
    return Markup(
        '<svg class="bar" viewBox="0 0 160 20" aria-hidden="true">{}{}'
        '<circle cx="{}" cy="10" r="3"/></svg>'
    ).format(_line("axis", 80, 0, 80, 20), _line("spread", low, 10, high, 10), dot)


def strip(title: str, x: Axis, marks: Iterable[tuple[float, str, float]]) -> Markup:
    """Upright marks along an axis, each given as its place, style and height from 0 to 1."""
    placed = {(round(2 + 996 * x.share(at)), style, height) for at, style, height in marks}
    lines = (
        _line(style, across, 1 - height, across, 1)
        for across, style, height in sorted(placed, key=lambda mark: (mark[2], mark[0]))
    )
    return Markup(
        '<svg class="cuts" viewBox="0 0 1000 1" preserveAspectRatio="none" role="img">'
        "<title>{}</title>{}</svg>"
    ).format(title, Markup("").join(lines))


def _line(style: str, *ends: float) -> Markup:
    return Markup('<line class="{}" x1="{}" y1="{}" x2="{}" y2="{}"/>').format(style, *ends)


def _text(label: str, x: float, y: float, anchor: str) -> Markup:
    return Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>').format(x, y, anchor, label)

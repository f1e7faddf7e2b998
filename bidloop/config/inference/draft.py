"""From logs to the text of a config, with the reason for what it leaves out."""

import json
import re
import tempfile
import textwrap
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from agents.joiner.goals import FOLDERS_BY_EVENT, converts
from bidloop.config import parse_config
from bidloop.config.inference.evidence import find_ids
from bidloop.config.inference.groups import group_files, patterns_of
from bidloop.config.inference.kinds import assign_kinds, preset_for, split_mixed
from bidloop.config.inference.roles import Guess, guess_roles, share_features
from bidloop.config.inference.samples import Header, Sample, header_of, sample_of
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.files import open_logs
from streams.files.listing import find_files

_WIDTH = 100
_MMPS, _MOST_STEPS = ("appsflyer", "adjust"), 3
_TRIED_UP_TO_BYTES = 200 << 20


@dataclass(frozen=True)
class Draft:
    text: str
    doubts: list[str]
    """What the user has to fill in or confirm. The text has them as comments too."""


def guess_config(
    patterns: Sequence[str] = (),
    beside: Path | None = None,
    known: Mapping[Kind, pl.DataFrame | list[str]] | None = None,
) -> Draft:
    """A config for files, or for logs whose kinds are `known`.

    Paths below `beside` are written relative to it, and all others in full.
    """
    doubts: list[str] = []
    if known:
        samples = [sample for kind, log in known.items() for sample in _known(kind, log)]
    else:
        groups = group_files(find_files(patterns, Path.cwd(), ""), doubts)
        samples = [part for group in groups for part in split_mixed(group, len(groups) == 1)]
        assign_kinds(samples, doubts)
    chosen = _one_of_each_kind(samples, doubts)
    ids = {} if all(preset_for(sample) == "ga4" for sample in chosen) else find_ids(chosen)
    guesses = []
    for at, sample in enumerate(chosen):
        later = {other.kind: ids.get(other.kind) for other in chosen[at + 1 :] if other.kind}
        guess = guess_roles(sample, ids.get(sample.kind), later, alone=len(chosen) == 1)
        guess.has_own_id = preset_for(sample) == "openrtb" or preset_for(chosen[0]) == "ga4"
        doubts += [f"[{sample.kind}s] {doubt}." for doubt in _to_fill_in(guess, len(chosen) > 1)]
        guesses.append(guess)
    if [guess.sample.kind for guess in guesses[:2]] == [Kind.IMPRESSION, Kind.CLICK]:
        share_features(*guesses[:2])
    body = "\n".join(line for guess in guesses for line in _table(guess, patterns, beside))
    body += "\n".join(["", *_other_tables(guesses), ""])
    if not known and not doubts and sum(s.size for s in chosen) < _TRIED_UP_TO_BYTES:
        doubts += _try_out(body, beside or Path.cwd())
    head = ["# Written by `bidloop init` from the logs' first rows. `bidloop check` tests it."]
    head += [line for doubt in doubts for line in _comment(f"TO DO: {doubt}")]
    return Draft("\n".join([*head, body]), doubts)


def _known(kind: Kind, log: pl.DataFrame | list[str]) -> Iterator[Sample]:
    if isinstance(log, list):
        samples = group_files(find_files(log, Path.cwd(), f"[{kind}s] files: "), [])
    else:
        name = f"the {kind}s frame"
        samples = [sample_of([(log, name, header_of(log, name) or Header([], False))])]
    for sample in samples:
        sample.kind = kind
        yield sample


def _one_of_each_kind(samples: list[Sample], doubts: list[str]) -> list[Sample]:
    chosen: dict[Kind, Sample] = {}
    for sample in sorted(samples, key=lambda sample: -sample.size):
        if not len(sample):
            what = f"{sample.kind}s" if sample.only else "rows"
            doubts.append(f"{sample.name} has no {what} that can be read, and is left out.")
        elif sample.kind is None or chosen.setdefault(sample.kind, sample) is not sample:
            what = f"a second log of {sample.kind}s" if sample.kind else "no log of a missing kind"
            doubts.append(
                f"{sample.name} is {what}, and is left out. If it holds more events, add it to "
                f"their table's files. {FOLDERS_BY_EVENT}"
            )
    if not chosen:
        raise InputError(" ".join(["There is no log to write a config for.", *doubts]))
    return [chosen[kind] for kind in Kind if kind in chosen]


def _to_fill_in(guess: Guess, joined: bool) -> Iterator[str]:
    if guess.sample.headerless:
        yield (
            "has no header, so its columns are called c1, c2 and so on, and their roles are "
            "guessed from their values alone. Fill in their names under columns, say which is "
            "the campaign, and take out of the features whatever is not known at bid time"
        )
    if guess.settings.get("preset") == "appsflyer":
        yield "AppsFlyer exports follow the app's time zone. Set timezone to it"
    preset = guess.settings.get("preset")
    needed = () if guess.has_own_id or not joined else ("id",) if preset else ("id", "time")
    for name in needed:
        if name not in guess.used:
            yield f'has no column that is clearly the {name}. Fill in {name} = "COLUMN"'
    yield from guess.to_fill_in


def _table(guess: Guess, given: Sequence[str], beside: Path | None) -> Iterator[str]:
    sample = guess.sample
    yield from ("", f"[{sample.kind}s]")
    yield _setting("files", patterns_of(sample.paths, given, beside) if sample.paths else [])
    if sample.headerless:
        yield _setting("columns", [column.name for column in sample.columns])
    if sample.only and "preset" not in guess.settings:
        yield _setting("only", sample.only)
    for name, value in guess.settings.items():
        yield _setting(name, value) + _REMARKS.get(name if value else "", "")
    time = guess.used.get("time")
    if (
        time
        and time.numbers is None
        and not time.probe.str.contains(r"(Z|UTC|:.*[+-][\d:]+)$").any()
    ):
        yield '# timezone = "Europe/Berlin"  # the times have no offset, and are read as UTC'
    for column in sample.ignored:
        yield from _comment(f"Left out {_quoted(column)}: two columns have that name.")
    for column, why in guess.left_out.items():
        yield from _comment(f"Left out {_quoted(column)}: {why}.")


_REMARKS = {
    "": "  # the column of this name is something else",
    "clicked": "  # the outcome stands on the same row",
    "clicked_at": "  # the outcome stands on the same row",
    "converted": "  # the outcome stands on the same row",
    "converted_after": "  # the outcome's delay, and so no feature: it would leak",
    "converted_at": "  # the outcome, and so no feature: it would leak",
    "price": "  # no feature: the price paid is not known at bid time",
    "user": "  # keys profiles, and is no feature",
}


def _other_tables(guesses: list[Guess]) -> Iterator[str]:
    used = {name: column for guess in guesses for name, column in guess.used.items()}
    if "currency" in used and used["currency"].distinct > 1:
        yield from ("", "# [currencies]  # what one unit of each is worth in your own")
        for code in used["currency"].values.unique().sort().head(50):
            yield f"# {_quoted(code)} = 1.0"
    funnel = list(_funnel(guesses))
    if "time" in used or any("preset" in guess.settings for guess in guesses):
        yield from ("", "[join]  # the defaults", '# click_window = "10m"')
        yield from [] if funnel else ['# conversion_window = "7d"']
    if "event" in used and used["event"].distinct > 1 and not funnel:
        events = used["event"].values.unique().sort().head(8).to_list()
        likely = pl.Series(events).filter(converts(pl.Series(events), [])).to_list() or events
        yield f"# goal = {_quoted(likely[-1])}  # count one of: {', '.join(map(_quoted, events))}"
    yield from funnel


def _funnel(guesses: list[Guess]) -> Iterator[str]:
    """An app's goals: the install, and the commonest events as later steps."""
    guess = guesses[-1]
    column = guess.used.get("event") or guess.sample.column("event_name")
    if guess.sample.kind is not Kind.CONVERSION or column is None:
        return
    names = column.values.filter(converts(column.values, [])).rename("event")
    ranked = names.value_counts().sort("count", "event", descending=[True, False])["event"]
    by_goal = {_goal_name(event): event for event in reversed(ranked.to_list())}
    later = [goal for goal in reversed(by_goal) if goal not in ("", "install", "ad_revenue")]
    # An MMP may leave an install unnamed.
    if not later or not ("install" in by_goal or guess.settings.get("preset") in _MMPS):
        return
    yield from ("", "[goals.install]  # a campaign buys this, unless [[campaigns]] names another")
    yield f"events = [{_quoted(by_goal.get('install', 'install'))}]"
    yield 'window = "7d"'
    if any(each.sample.kind is Kind.IMPRESSION for each in guesses):
        yield '# view_window = "1d"  # an install after an impression without a click counts too'
    for goal in later[:_MOST_STEPS]:
        yield from ("", f"[goals.{goal}]", f"events = [{_quoted(by_goal[goal])}]")
        yield from ('after = "install"', 'window = "7d"')


def _goal_name(event: str) -> str:
    return re.sub(r"\W+", "_", event.lower(), flags=re.ASCII).strip("_").removeprefix("af_")[:64]


def _try_out(text: str, folder: Path) -> list[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
            config = parse_config(tomllib.loads(text), folder=folder)
            return open_logs(config, Path(scratch)).warnings
    except InputError as error:
        return [str(error)]


def _setting(name: str, value: str | float | list[str] | dict[str, list[str]]) -> str:
    if isinstance(value, dict):
        ((column, values),) = value.items()
        return f"{name} = {{ {_quoted(column)} = [{', '.join(map(_quoted, values))}] }}"
    if isinstance(value, float | int):
        return f"{name} = {value:g}"
    if isinstance(value, str):
        return f"{name} = {_quoted(value)}"
    items = [_quoted(item) for item in value]
    if len(line := f"{name} = [{', '.join(items)}]") <= _WIDTH:
        return line
    lines = ["   "]
    for item in items:
        if len(lines[-1]) + len(item) + 2 > _WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {item},"
    return "\n".join([f"{name} = [", *lines, "]"])


def _quoted(text: str) -> str:
    """As a TOML string. Whatever a column is called, it stays text."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _comment(text: str) -> list[str]:
    printable = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
    return textwrap.wrap(
        printable, _WIDTH, initial_indent="# ", subsequent_indent="#   ", break_long_words=False
    )

"""Moving a running service to another config: what that changes, and asking for it."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agents.plan import Plan
from agents.runtime.founding import next_change, service_fingerprint
from agents.settings.challengers import overrides_of
from bidloop.config import Config
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import format_duration
from bidloop_contract.errors import InputError
from bidloop_contract.kafka.cluster import Cluster
from online_models.layout import Field, IndexSource
from state.header import differences
from streams.kafka.control import Change, read_control, send_command

_FIXED = ("inputs", "kafka.", "history.", "identity.", "model.delay")
_ANOTHER_SERVICE = "For that, start a second service from a backtest."


@dataclass(frozen=True)
class Proposal:
    change: Change
    sentences: list[str]
    """What it would change. Empty if nothing."""


def running_changes(cluster: Cluster) -> list[Change]:
    if not (changes := read_control(cluster).changes):
        raise InputError("No learner of this release has run yet. Start `bidloop run` first.")
    return changes


def propose(cluster: Cluster, config: Config, tables: Mapping[str, Any]) -> Proposal:
    """Raises `InputError` for what cannot be changed."""
    changes, plan = running_changes(cluster), config.revised(tables)[0]
    fingerprint = service_fingerprint(plan, config.kafka)
    for name, sentence in differences(changes[-1].fingerprint, fingerprint).items():
        if name.startswith(_FIXED):
            raise InputError(f"{sentence}, which a running service cannot do. {_ANOTHER_SERVICE}")
    change = next_change(cluster, changes, dict(tables), fingerprint)
    *_, old = in_force = [config.revised(own.tables)[0] for own in changes[change.oldest :]]
    if tables == changes[-1].tables:
        if changes[-1].after is None:
            raise InputError("This change is recorded, and still pending. See `bidloop status`.")
        return Proposal(change, [])
    if refusal := next((own for was in in_force for own in _refusals(was, plan)), None):
        raise InputError(refusal)
    if plan.settings() != old.settings():
        alike = (name for name, own in old.challengers.items() if own.settings() == plan.settings())
        change.promoted = next(alike, None)
    source = old.challengers[change.promoted] if change.promoted else old
    sentences = [*_of_features(source, plan), *_of_goals(old, plan), *_of_challengers(old, plan)]
    if change.promoted:
        sentences.insert(
            0, f'The challenger "{change.promoted}" takes over, with all it has learned.'
        )
    others = _of_other_keys(changes[-1].tables, tables)
    return Proposal(change, [*sentences, *others] or ["The config is only written otherwise."])


def promoting(tables: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The tables in which this challenger's settings are the model's own."""
    challengers = dict(tables.get("challengers", {}))
    if name not in challengers:
        known = ", ".join(challengers) or "none. Add [challengers.NAME], and `bidloop apply`"
        raise InputError(f'The service has no challenger "{name}". It has {known}.')
    own = overrides_of(name, challengers.pop(name))
    merged = {table: tables.get(table, {}) | keys for table, keys in own.items()}
    merged["model"] = {k: v for k, v in merged["model"].items() if v not in (None, {})}
    return {
        k: v
        for k, v in {**tables, **merged, "challengers": challengers}.items()
        if v or k in tables
    }


def request(cluster: Cluster, change: Change, wait: float) -> int:
    """Returns the time after which it holds."""
    deadline, sent = time.monotonic() + wait, False
    while True:
        changes = read_control(cluster).changes
        if recorded := changes[change.number :]:
            if recorded[0].tables != change.tables:
                raise InputError("Another change came first, so this one is void. Try it again.")
            if recorded[0].after is not None:
                return recorded[0].after
        elif not sent and changes[-1].after is not None:
            send_command(cluster.kafka, change)
            sent = True
        if time.monotonic() > deadline:
            which = "the change is recorded" if sent else "an earlier change is still pending"
            raise TimeoutError(
                f"{which}, but within {wait:g} s not all joiners and the learner have agreed on "
                "its time. Until they all run, the clock stands still: see `bidloop status`."
            )
        time.sleep(0.3)


def _refusals(old: Plan, new: Plan) -> Iterator[str]:
    is_stock = old.has_stock_model or new.has_stock_model
    if is_stock and differences(old.fingerprint(), new.fingerprint()):
        yield f"A stock River model cannot be changed while it runs. {_ANOTHER_SERVICE}"
    if new.looks_ahead:
        yield 'delay = "oracle" looks ahead, so only a backtest can use it.'
    if old.goals.heads != new.goals.heads and any(
        own.model.delay != "buckets" for own in (new, *new.challengers.values())
    ):
        yield 'Windows and goals can change only where every model has delay = "buckets".'
    for own in (new, *new.challengers.values()):
        if own.layout.fields[0].size != old.layout.fields[0].size:
            yield (
                "The size of the field campaign cannot change. To change that of the others, keep "
                f"it with sizes = {{ campaign = {old.layout.fields[0].size} }} under [features]."
            )
    if name := old.joining.blurs_otherwise(new.joining):
        yield f'How "{name}" is kept personal cannot change. Give the feature another name.'
    for name in {*old.joining.categorical, *old.joining.numeric}:
        widths = [own.joining.categorical.get(name, 0) for own in (old, new)]
        is_listed = name in (*new.joining.categorical, *new.joining.numeric)
        if is_listed and min(widths[0], 2) != min(widths[1], 2):
            yield f'The feature "{name}" cannot change its type. Give it another name.'


def _of_features(old: Plan, new: Plan) -> Iterator[str]:
    def called(field: Field) -> str:
        return f'The {"cross" if field.source is IndexSource.CROSS else "feature"} "{field.name}"'

    kept = {field.name for field, _ in new.layout.kept_from(old.layout)}
    before, now = ({field.name for field in plan.layout.fields} for plan in (old, new))
    for field in new.layout.fields:
        if field.name not in before:
            yield f"{called(field)} is added, and starts afresh."
        elif field.name not in kept:
            yield f"{called(field)} finds its slots in another way, so it starts afresh."
    for field in old.layout.fields:
        if field.name not in now:
            yield f"{called(field)} is removed. The other weights take over what they can of it."
    factors = [plan.model.factors * (plan.model.kind == "fm") for plan in (old, new)]
    if factors[0] != factors[1]:
        yield "The weights stay, and the factors " + ("start afresh." if factors[1] else "go.")
    if (old.watched, old.publisher) != (new.watched, new.publisher):
        fields = " and ".join(f'"{name}"' for name in (new.watched, new.publisher) if name)
        yield f"The guard now watches {fields}. A new watch has to learn its rhythm."


def _of_goals(old: Plan, new: Plan) -> Iterator[str]:
    def called(plan: Plan, head: GoalHead) -> str:
        return f'{"view-through of " * head.of_views}the goal "{head.goal or plan.join.goal_name}"'

    kept = {head: was for was, head in new.goals.kept_from(old.goals)}
    for head in new.converting:
        name = called(new, head)
        if (was := kept.get(head)) is None:
            yield f"It begins to learn {name}, afresh, from the auctions that follow."
            continue
        before, now = format_duration(was.window), format_duration(head.window)
        if was.window != head.window:
            yield f"The window of {name} goes from {before} to {now}, for open windows too."
        elif was.edges != head.edges:
            yield f"The delay buckets of {name} move, and their weights with them."
        if was.window < head.window:
            yield f"Predictions cover {before} until the later buckets have closed once."
        if sorted(was.events) != sorted(head.events) and not head.of_views:
            yield f"The events of {name} become: {', '.join(head.events) or 'any'}."
        if old.goals.is_plain != new.goals.is_plain and not head.of_views:
            yield f"The value of {name} is learned in another way, so it starts afresh."
    for head in old.converting:
        if head not in kept.values():
            bids = "" if head.of_views else " Campaigns that name it get no more bids."
            yield f"It forgets {called(old, head)}.{bids}"
    moved = {*old.goals.campaigns.items()} ^ {*new.goals.campaigns.items()}
    for campaign in sorted({name for name, _ in moved}):
        goal, window = new.goals.of_campaign(campaign)
        goal = goal or new.join.goal_name
        yield f'The campaign "{campaign}" now buys "{goal}" within {format_duration(window)}.'
    if old.goals.default and new.goals.default not in (old.goals.default, ""):
        yield f'Campaigns that are not listed now buy "{new.goals.default}".'


def _of_challengers(old: Plan, new: Plan) -> Iterator[str]:
    for name, own in new.challengers.items():
        if name not in old.challengers:
            start = "from the model's weights" if own.model.delay == new.model.delay else "afresh"
            yield f'The challenger "{name}" begins, {start}.'
        elif own.settings() != old.challengers[name].settings():
            yield f'The challenger "{name}" changes, and its comparison starts again.'
    for name in old.challengers.keys() - new.challengers.keys():
        if old.challengers[name].settings() != new.settings():
            yield f'The challenger "{name}" ends.'


def _of_other_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    told = {
        "features",
        "numeric",
        "multi_valued",
        "conversion_window",
        "buckets",
        "goal",
        "crosses",
        "ignore",
    }
    for table in sorted({*old, *new} - {"goals", "campaigns", "challengers"}):
        before, now = old.get(table, {}), new.get(table, {})
        if keys := [
            key for key in sorted({*before, *now} - told) if before.get(key) != now.get(key)
        ]:
            yield f"Under [{table}], these change: {', '.join(keys)}."

"""Sends labels to a live service's profilers, which pass them on to bidders."""

from contextlib import closing

import numpy as np

from bidloop.audiences.population import Population
from bidloop.config import Config
from bidloop_contract.arrays import Array
from bidloop_contract.kafka.cluster import Cluster
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.profiles.acts import Act, plain_label, tag_of
from bidloop_contract.profiles.record import LABELS
from streams.activity import Activity
from streams.kafka.activity_topic import send_activity
from streams.kafka.outbox import Outbox
from streams.kafka.reports import ProfilerReport, now, read_own_reports

_ROWS_AT_ONCE = 500_000


def service_time(config: Config) -> int:
    """The profilers' clock, which on replayed logs is far from the wall's."""
    ensure_topics(config.kafka, config.kinds(), profiles=True)
    with Cluster(config.kafka) as cluster:
        clocks = [report.clock for report in read_own_reports(cluster, ProfilerReport) if report]
    return max(filter(None, clocks), default=now())


def send_labels(config: Config, labels: Activity) -> None:
    profilers = config.profilers(config.kafka.partitions)
    with closing(Outbox(config.kafka, "labels")) as outbox:
        for start in range(0, len(labels), _ROWS_AT_ONCE):
            with outbox.transaction():
                send_activity(
                    outbox, config.kafka, labels[start : start + _ROWS_AT_ONCE], profilers
                )


def changes_to(population: Population, label: str, members: Array) -> tuple[Activity, int]:
    """What makes exactly these users have a label, and how many have no room for another."""
    parts, tag, full = [Activity.none()], tag_of(plain_label(label)), 0
    for people in population:
        held = people.records["labels"]
        has, wanted = (held == tag).any(axis=1), np.isin(people.users, members)
        full += int(np.count_nonzero(wanted & ~has & ((held > 0).sum(axis=1) == LABELS)))
        acts = np.where(wanted, Act.LABEL, Act.UNLABEL)
        changes = Activity.of(people.users, acts, population.clock, campaign=tag)
        parts.append(changes[has != wanted])
    return Activity.concat(parts), full

"""How activity and claims travel to the profilers: to the partition that has their user."""

import numpy as np
import polars as pl

from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.profiles.pseudonyms import shares_of
from streams.activity import ACTIVITY_KEY, CLAIMS_KEY, CLOCK_KEY, Activity
from streams.decoding.packing import packed
from streams.kafka.outbox import Outbox

_ROWS_TO_A_RECORD = 16_000


def send_activity(
    outbox: Outbox,
    kafka: KafkaSettings,
    activity: Activity,
    profilers: int,
    clock: tuple[int, int] | None = None,
) -> None:
    """With `clock`, a joiner's number and its clock, every partition is told how far it has got."""
    topic, homes = kafka.topic("activity"), shares_of(activity.user, profilers)
    for home in np.unique(homes).tolist():
        own = activity[homes == home]
        for start in range(0, len(own), _ROWS_TO_A_RECORD):
            value = own[start : start + _ROWS_TO_A_RECORD].to_bytes()
            outbox.send(topic, value, ACTIVITY_KEY, partition=home)
    if clock:
        for home in range(kafka.partitions):
            outbox.send(topic, b"%d %d" % clock, CLOCK_KEY, partition=home)


def send_claims(outbox: Outbox, kafka: KafkaSettings, claims: pl.DataFrame, profilers: int) -> None:
    """Conversions with a `pseudonym` and no id."""
    homes = shares_of(claims["pseudonym"].to_numpy(), profilers)
    for home in np.unique(homes).tolist():
        for record in packed(claims.filter(homes == home)):
            outbox.send(kafka.topic("activity"), record, CLAIMS_KEY, partition=home)

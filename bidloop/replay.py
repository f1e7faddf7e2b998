"""A config's logs on their way to Kafka, prepared as a backtest would prepare them."""

from functools import partial
from typing import Any

from agents.joiner.privacy import depersonalised
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import Config
from bidloop_contract.kafka.topics import ensure_topics
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from streams.files import Timeline
from streams.kafka.replay import Replayed, replay


def replay_logs(config: Config, logs: Timeline, **options: Any) -> Replayed:
    """`options` are those of `streams.kafka.replay.replay`."""
    if config.history or config.identity:
        Pseudonyms.from_environment()  # a throwaway's pseudonyms would be nobody's
    prepared = UserLogs(config, logs)
    optional = {"profiles": config.history is not None, "outcomes": config.outcomes.record}
    ensure_topics(config.kafka, config.kinds(), **optional)
    private = partial(depersonalised, config.plan().joining)
    return replay(
        prepared, config, config.kafka, depersonalise=private, labels=prepared.labels(), **options
    )

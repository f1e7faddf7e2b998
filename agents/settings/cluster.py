"""The [cluster] table."""

from pydantic import Field

from bidloop_contract.config.section import Section


class ClusterSettings(Section):
    """More than one process or thread. A scheduler needs the extra "cluster"."""

    scheduler: str | None = None
    """A Dask scheduler, such as "tls://dask:8786". Its workers are the live learner's parameter
    servers. A backtest takes `--scheduler` instead."""
    trainers: int = Field(default=1, ge=1, le=16)
    """On how many threads a backtest learns clicks. More than one gives slightly other weights."""

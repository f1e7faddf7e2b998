"""The [cluster] table."""

from bidloop_contract.config.section import Section


class ClusterSettings(Section):
    """More than one process. It needs the extra "cluster"."""

    scheduler: str | None = None
    """A Dask scheduler, such as "tls://dask:8786". Its workers are the live learner's parameter
    servers. A backtest takes `--scheduler` instead."""

"""`bidloop run`."""

import errno
import logging
import os
import sys
from pathlib import Path

import click

from bidloop_contract.errors import InputError

_ROLES = ("joiner", "learner", "publisher", "recorder", "profiler", "rekeyer", "shader")

_log = logging.getLogger(__name__)


@click.command()
@click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
@click.option(
    "--role",
    "roles",
    multiple=True,
    type=click.Choice(_ROLES),
    help="Take only this role. Can be repeated.  [default: all]",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="For metrics and health.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="For metrics and health.  [default: the first free one from 9464]",
)
@click.option(
    "--log-format",
    type=click.Choice(["json", "text"]),
    help="[default: text on a terminal, otherwise json]",
)
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on past records or checkpoints that are gone, and records in the wrong partition.",
)
def command(
    config_path: Path,
    roles: tuple[str, ...],
    host: str,
    port: int | None,
    log_format: str | None,
    accept_loss: bool,
) -> None:
    """Run the loop on Kafka until it is told to stop.

    It creates the topics that are missing. Start it several times to share the joining: a second
    learner, publisher or rekeyer stands by.
    """
    from agents.runtime.founding import join_service
    from agents.runtime.monitoring.log_lines import log_to_stderr
    from agents.worker import run_worker
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import explained

    config = load_config(config_path)
    if config.plan().looks_ahead:
        raise InputError('[model] delay = "oracle" looks ahead, so only a backtest can use it.')
    if "rekeyer" in roles and not config.kafka.rekey:
        raise InputError("--role rekeyer has nothing to do: rekey under [kafka] lists no input.")
    if "profiler" in roles and not config.history:
        raise InputError("--role profiler has nothing to do: the config has no [history].")
    if "shader" in roles and not config.kafka.shading:
        raise InputError("--role shader has nothing to do: set shading = true under [kafka].")
    if "recorder" in roles and not config.outcomes.record:
        raise InputError("--role recorder has nothing to do: record under [outcomes] is false.")
    optional = {
        "recorder": config.outcomes.record,
        "rekeyer": config.kafka.rekey,
        "profiler": config.history,
        "shader": config.kafka.shading,
    }
    roles = roles or tuple(role for role in _ROLES if optional.get(role, True))
    log_to_stderr(as_json=log_format == "json" if log_format else not sys.stderr.isatty())
    with explained(config.kafka):
        service = join_service(config, accept_loss=accept_loss)
    try:
        with explained(config.kafka):
            run_worker(service, dict.fromkeys(roles), host, port)
    except InputError as error:
        _log.error("%s", error)
        status = 2
    except OSError as error:
        _log.error("%s", _explain(error, service.state.dir))
        status = 1
    except Exception:
        _log.exception("The worker stopped on an unexpected error. Its state is whole.")
        status = 1
    else:
        _log.info("Stopped")
        status = 0
    os._exit(status)  # a client's thread can wait for ever on a broker that is away


def _explain(error: OSError, folder: Path) -> str:
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"The disk that holds {folder} is full. Nothing is lost: make room, or point dir "
            f"under [state] at a larger disk, and start the worker again. ({error})"
        )
    return f"The worker stopped: {error}"

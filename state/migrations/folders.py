"""Without a [state] table, format 1 kept its state in the working directory."""

import logging
import os
from pathlib import Path

from state.settings import StateSettings

_log = logging.getLogger(__name__)


def find_state(state: StateSettings, service: str) -> StateSettings:
    """It is used where it lies: a running worker or another service may be using it too."""
    earlier = StateSettings().dir.absolute()
    if state.model_fields_set or _holds(state.dir, service):
        return state
    if not _holds(earlier, service) and _can_write(state.dir):
        return state
    _log.warning(
        "The state is in %s, where only a worker that starts in this folder finds it. Write that "
        "path as dir under [state].",
        earlier,
    )
    return state.model_copy(update={"dir": earlier})


def _holds(folder: Path, service: str) -> bool:
    return (folder / "checkpoints" / service).is_dir()


def _can_write(folder: Path) -> bool:
    return os.access(folder if folder.exists() else folder.parent, os.W_OK)

"""What a live joiner stores beside its windows, and when that cannot be taken up again."""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from agents.live.intake import InputState
from agents.live.journal import Sent
from agents.live.service import Service
from state.stamp import Stamp
from state.store import Store
from streams.errors import InputError
from streams.frames import Kind

PROGRESS_KEY = b"live/progress"

_log = logging.getLogger(__name__)


class Progress(BaseModel):
    """Stored with the joiner's windows, in the same write."""

    stamp: dict[str, Any]
    offsets: dict[str, int] = {}
    inputs: dict[Kind, InputState] = {}
    sent: Sent = Sent()
    journal: int = 0
    """Every move in the journal below this offset has been made."""

    @property
    def rank(self) -> tuple[int, ...]:
        return sum(self.offsets.values()), self.journal


def read_progress(folder: Path, stamp: Stamp) -> Progress | None:
    """None if the folder holds no state, or only a damaged one."""
    if not folder.exists():
        return None
    try:
        with Store(folder) as store:
            text = store.get(PROGRESS_KEY)
    except OSError as error:
        if "Corruption" not in str(error):
            raise
        _log.warning("A checkpoint has to replace the joiner's own state: %s", error)
        return None
    if text is None:
        return None
    stamp.check(json.loads(text)["stamp"], folder)
    return Progress.model_validate_json(text)


def check_rekeying(progress: Progress, service: Service, number: int) -> None:
    """An input can move to its re-keyed copy once, at the point that its output has reached."""
    kafka = service.kafka
    for kind in service.plan.kinds:
        plain, rekeyed = kafka.input_topic(kind), f"{kind}s" in kafka.rekey
        if not rekeyed and kafka.topic(f"{kind}s.keyed") in progress.sent.offsets:
            raise InputError(
                f'"{kind}s" is no longer in rekey under [kafka], so its events would be read a '
                "second time. Put it back."
            )
        reached = progress.offsets.get(plain, service.origin((plain, number)))
        if rekeyed and reached < progress.sent.offsets.get(plain, 0):
            raise InputError(
                f'The state of joiner-{number} is older than the change that put "{kind}s" in '
                "rekey under [kafka]. Take it out, run until the joiners stop or catch up, and "
                "put it in again."
            )

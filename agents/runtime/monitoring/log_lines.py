"""A worker's log on standard error: one JSON object to a line, or plain text for a terminal."""

import json
import logging
import os
from datetime import UTC, datetime
from time import monotonic

from bidloop_contract.config.kafka import KEY_PASSWORD_VARIABLE, PASSWORD_VARIABLE

_SECRETS = (PASSWORD_VARIABLE, KEY_PASSWORD_VARIABLE, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_REPEAT_S = 30


def log_to_stderr(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(as_json))
    handler.addFilter(_Repeats())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for ours in ("agents", "bidloop", "state", "streams"):
        logging.getLogger(ours).setLevel(logging.INFO)
    logging.getLogger("agents.runtime.faust_hooks").setLevel(logging.WARNING)  # Faust's own chatter
    for timer in ("mode.timers", "kafka.net.selector"):  # they warn whenever a step is busy
        logging.getLogger(timer).setLevel(logging.ERROR)


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._secrets = [secret for name in _SECRETS if (secret := os.environ.get(name))]

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        line["message"] = self._hide(record.getMessage())
        if record.exc_info:
            line["traceback"] = self._hide(self.formatException(record.exc_info))
        if self._as_json:
            return json.dumps({**getattr(record, "facts", {}), **line}, default=str)
        text = f"{time[11:19]} {line['level']:<7} {line['message']}"
        return f"{text}\n{line.get('traceback', '')}".rstrip()

    def _hide(self, text: str) -> str:
        """No code of ours logs a secret. This is for the libraries."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


class _Repeats(logging.Filter):
    """While a broker is away, the clients complain many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._said_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(("kafka", "aiokafka")):
            return True
        place = record.pathname, record.lineno
        if monotonic() < self._said_at.get(place, -_REPEAT_S) + _REPEAT_S:
            return False
        self._said_at[place] = monotonic()
        return True

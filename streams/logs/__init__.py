"""Log files as people have them, read as events in order of arrival."""

from streams.logs.opening import open_logs
from streams.logs.timeline import Timeline

__all__ = ["Timeline", "open_logs"]

"""Log files as people have them, read as events in order of arrival."""

from streams.files.opening import open_logs
from streams.files.timeline import Timeline

__all__ = ["Timeline", "open_logs"]

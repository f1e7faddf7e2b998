"""One module per command. Each exposes a click `command` and imports its work lazily."""

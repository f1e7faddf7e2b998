"""Which devices are one person's: by their logins, and by the signals that they share."""

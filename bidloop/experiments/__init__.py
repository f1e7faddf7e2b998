"""What an experiment found: from a plain table, or from a config's logs."""

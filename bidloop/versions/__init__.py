"""Looking inside a published version."""

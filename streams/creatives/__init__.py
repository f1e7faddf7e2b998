"""From a catalogue of creatives to a table of their vectors."""

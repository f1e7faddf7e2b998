"""What travels: events, batches, log readers, topics and their codecs."""

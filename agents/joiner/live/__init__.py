"""The joiner on Kafka, and what lets another worker repeat its steps."""

"""The roles. Each folder has a pure `stage` and the Faust `agent` that runs it on Kafka."""

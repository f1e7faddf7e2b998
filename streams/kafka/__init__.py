"""What speaks to Kafka: connections, topics, and the records of each of bidloop's own."""

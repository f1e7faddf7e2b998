"""What the service and its bidders must agree on. It has light dependencies only."""

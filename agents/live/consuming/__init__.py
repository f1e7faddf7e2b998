"""From a consumer group to slices of records, through Faust."""

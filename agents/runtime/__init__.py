"""The stages on Kafka: Faust agents, and what lets them survive crashes and move about.

A `Role` is one consumer group. It opens a `Desk` for each unit of work that the group gives it.
"""

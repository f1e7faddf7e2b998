"""What the agents share, and what lets them survive crashes and move between workers.

A role is one consumer group. In each worker, a `TaskManager` opens a `Task` for each unit of work
that the group gives it. `agents.runtime.stored_task` has the commit protocol.
"""

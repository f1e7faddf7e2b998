"""Lists of users: label files that come in, audiences that go out, and the forgotten."""

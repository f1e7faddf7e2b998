"""What a scoring server may be asked for, and by whom."""

from dataclasses import dataclass, field

from bidloop.http.tokens import check_token

TOKEN_VARIABLE = "BIDLOOP_SERVE_TOKEN"
SHARED_BODIES = 16
"""The size of `shared` times the rows may be so many times `max_bytes`."""


@dataclass(frozen=True)
class ServerSettings:
    """The limits hold for each worker."""

    host: str = "127.0.0.1"
    port: int = 8080
    workers: int = 1
    token: str | None = field(default=None, repr=False)
    coalesce: bool = True
    deadline_ms: float = 100.0
    queue_rows: int = 1024
    max_rows: int = 1024
    max_bytes: int = 1 << 20
    max_connections: int = 1000

    def __post_init__(self) -> None:
        check_token(self.token, self.host, TOKEN_VARIABLE)

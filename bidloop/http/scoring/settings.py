"""What a scoring server may be asked for, and by whom."""

import ipaddress
from dataclasses import dataclass, field

from bidloop.http.limits import SHORTEST_TOKEN
from bidloop_contract.errors import InputError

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
        if self.token is None and not _is_loopback(self.host):
            raise InputError(
                f'Other machines can reach "{self.host}", so the server needs a token. '
                f"Set {TOKEN_VARIABLE} to a random text of at least {SHORTEST_TOKEN} characters."
            )
        if self.token is not None and not (
            len(self.token) >= SHORTEST_TOKEN and all("!" <= c <= "~" for c in self.token)
        ):
            raise InputError(
                f"{TOKEN_VARIABLE} must have at least {SHORTEST_TOKEN} ASCII characters, "
                "and no spaces."
            )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

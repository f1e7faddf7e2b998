"""The [identity] table."""

from typing import Self

from pydantic import Field, model_validator

from bidloop_contract.config.section import Section
from bidloop_contract.config.source_tables import Names
from bidloop_contract.durations import DAY, Duration
from bidloop_contract.profiles.pseudonyms import Pseudonyms

MAX_SIGNALS = 4
LOGIN, SIGNAL = "login", "signal"
TOKEN = f"(?:{LOGIN}|{SIGNAL}):[0-9a-f]{{16}}"


class IdentitySettings(Section):
    """Links between the devices of one person. Without this table there are none."""

    login: str | None = Field(default=None, min_length=1)
    """A column that links devices for certain, such as an account's id."""
    signals: Names = Field(default=(), max_length=MAX_SIGNALS)
    """Columns that link them probably, such as an IP address. They are never features."""
    confidence: float = Field(default=0.7, ge=0.5, le=1)
    """The least chance of being right at which signals make a link."""
    expire_after: Duration = Field(default="30d", ge=DAY)  # type: ignore[assignment]
    """A link ends so long after its last evidence."""

    @model_validator(mode="after")
    def _links_by_something(self) -> Self:
        if not self.columns or len({*self.columns}) < len(self.columns):
            raise ValueError("name a login, some signals or both, and each column once")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return (*filter(None, [self.login]), *self.signals)

    def token(self, column: str, value: str, pseudonyms: Pseudonyms) -> str:
        """What an event's `signals` holds in the value's place. A login's pseudonym is that of a
        user with the same id, so that `bidloop forget` takes either.

        >>> IdentitySettings(login="id").token("id", "user-1", Pseudonyms("a key of some length"))
        'login:8771d768fc019481'
        """
        if column == self.login:
            return f"{LOGIN}:{pseudonyms.of(value):016x}"
        text = f"{column}\0{value.strip().lower()}"
        return f"{SIGNAL}:{pseudonyms.of(text):016x}"

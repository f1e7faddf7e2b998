"""What a live joiner stores beside its windows, and when that cannot be taken up again."""

from agents.joiner.live.intake import InputState
from agents.joiner.live.journal import Sent
from agents.runtime.service import Service
from agents.runtime.stored_task import StoredProgress
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind


class JoinerProgress(StoredProgress):
    offsets: dict[str, int] = {}
    inputs: dict[Kind, InputState] = {}
    sent: Sent = Sent()
    config: int = 0
    """The number of the config that holds at the joiner's clock."""
    journal: int = 0
    """Every move in the journal below this offset has been made."""

    @property
    def rank(self) -> tuple[int, ...]:
        return sum(self.offsets.values()), self.journal


def check_rekeying(progress: JoinerProgress, service: Service, number: int) -> None:
    """An input can move to its re-keyed copy once, at the point that its output has reached."""
    kafka = service.kafka
    for kind in service.plan.kinds:
        plain, rekeyed = kafka.input_topic(kind), f"{kind}s" in kafka.rekey
        if not rekeyed and kafka.topic(f"{kind}s.keyed") in progress.sent.offsets:
            raise InputError(
                f'"{kind}s" is no longer in rekey under [kafka], so its events would be read a '
                "second time. Put it back."
            )
        reached = progress.offsets.get(plain, service.origin((plain, number)))
        if rekeyed and reached < progress.sent.offsets.get(plain, 0):
            raise InputError(
                f'The state of joiner-{number} is older than the change that put "{kind}s" in '
                "rekey under [kafka]. Take it out, run until the joiners stop or catch up, and "
                "put it in again."
            )

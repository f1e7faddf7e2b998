"""The [experiment] and [canary] tables."""

import json
from typing import Literal, Self

from pydantic import Field, model_validator

from bidloop_contract.config.section import ConfigPath, Section
from bidloop_contract.config.source_tables import Names
from bidloop_contract.durations import Duration
from bidloop_contract.errors import InputError
from bidloop_contract.models.experiment import Design, Experiment
from bidloop_contract.models.uplift import MAX_FIELDS, Uplift

_MAX_UPLIFT_BYTES = 512 * 1024


class ExperimentSettings(Design):
    """Cells of users, who differ in the version or the policy that bids for them."""

    bids: Names = ()
    """The bidders' logs of `Placement.record`, for the report. They take the place of a list of
    users, and uplift learns from them."""
    enter_at: Literal["request", "bid"] = "request"
    """A user counts from their first record there, or from the first with a real or withheld bid.
    That is more precise, but fair only where all cells bid alike."""
    features: Names = ()
    """The features in those logs that describe the user, and on which uplift depends."""
    numeric: Names = ()
    """Likewise, those that are numbers."""
    goal: str | None = None
    """The goal under [goals] by which it is judged. By default, the first."""
    uplift: ConfigPath | None = None
    """The file that `bidloop experiment uplift` writes. The publisher passes on each change."""

    @model_validator(mode="after")
    def _uplift_can_be_learned(self) -> Self:
        fields = (*self.features, *self.numeric)
        if len(set(fields)) < len(fields) or len(fields) > MAX_FIELDS:
            raise ValueError(f"list at most {MAX_FIELDS} features, and each once")
        if (
            self.enter_at == "bid"
            and len({(c.version, c.bidding, c.budget) for c in self.cells}) > 1
        ):
            raise ValueError('cells that bid differently would enter other users. Use "request"')
        if "user" in fields:
            raise ValueError('"user" cannot be a feature: uplift would hand ids to every bidder')
        if not self.uplift and any(cell.value == "incremental" for cell in self.cells):
            raise ValueError('a cell bids on incremental value, so set uplift = "uplift.json"')
        return self

    def for_bidders(self) -> Experiment:
        """With the uplift model, once its file exists."""
        design = {key: getattr(self, key) for key in Design.model_fields}
        if self.uplift is None or not self.uplift.exists():
            return Experiment(**design)
        try:
            if self.uplift.stat().st_size > _MAX_UPLIFT_BYTES:
                raise ValueError(f"it is larger than {_MAX_UPLIFT_BYTES >> 10} KiB")
            uplift = Uplift.from_json(json.loads(self.uplift.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"[experiment] uplift: {self.uplift} cannot be used: {error}. "
                "Write it with `bidloop experiment uplift`."
            ) from None
        return Experiment(**design, uplift=json.loads(json.dumps(uplift.to_json())))


class CanarySettings(Section):
    """Whether a new version must prove itself on a share of the auctions first."""

    share: float = Field(default=0, ge=0, le=0.5)
    """The share of auctions that it scores. With 0, it goes into service at once."""
    tolerance: float = Field(default=0.1, gt=0, lt=1)
    """How much less it may earn for its cost than the version in service."""
    alarm: float = Field(default=0.3, gt=0, lt=1)
    """Likewise for delivery and for clicks, which a sound version may well trade away."""
    shortest: Duration = Field(default="15m")  # type: ignore[assignment]
    """It is not promoted sooner than this after its first impression."""
    longest: Duration = Field(default="2h", gt=0)  # type: ignore[assignment]
    """When the trial ends, decided or not. Newer versions wait until then."""
    undecided: Literal["promote", "roll back"] = "promote"
    """What happens to a version that has by then been shown neither sound nor worse."""

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.shortest > self.longest:
            raise ValueError("shortest must not be longer than longest")
        if 0 < self.share < 0.001:
            raise ValueError("share must be 0, or at least 0.001")
        return self

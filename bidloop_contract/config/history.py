"""The [history] table."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from bidloop_contract.config.section import ConfigPath, Section
from bidloop_contract.durations import MINUTE, SECOND, Duration, format_duration
from bidloop_contract.profiles.record import TALLIES
from bidloop_contract.profiles.rules import LABEL_NAME, Rule

PREFIX = "history."
SEQUENCE, PAIRS, LABEL_FEATURE = f"{PREFIX}recent", f"{PREFIX}pairs", f"{PREFIX}labels"
RECENCIES = ("since_view", "since_click", "since_conversion")


class HistorySettings(Section):
    """User profiles, and the features that they give. Without this table there are none."""

    horizons: tuple[Annotated[Duration, Field(ge=MINUTE)], ...] = Field(
        default=("1h", "1d", "7d"),  # type: ignore[arg-type]
        min_length=1,
        max_length=4,
    )
    """The half-lives of the counts, from short to long."""
    expire_after: Duration = Field(default="30d", ge=SECOND)  # type: ignore[assignment]
    """A profile is deleted after so long without activity."""
    vertical: str | None = None
    """The ad's feature by which counts are also kept. By default "vertical", else campaign."""
    features: tuple[str, ...] | None = None
    """The measures that the models see, such as "clicks_7d". By default seventeen of them."""
    sequence: bool = True
    """Give the models the last few events."""
    cohort: tuple[str, ...] = ()
    """Features of the request, such as country, that stand in for the events of a new user."""
    labels: dict[str, str] = Field(default={}, max_length=64)
    """Labels that follow from rules, such as { loyal = "conversions_7d > 1.5" }."""
    imported: tuple[str, ...] = Field(default=(), max_length=64)
    """The labels from `label_files` that the models see."""
    label_files: tuple[str, ...] = ()
    """Files with the columns user and label, and optionally time."""
    lag: Duration = Field(default="2m", ge=SECOND)  # type: ignore[assignment]
    """How far a bidder's profiles trail the events: `reorder` and a little. A backtest uses it."""
    logged: bool = False
    """The log files hold the history features that the bidder used, so none are rebuilt."""
    audiences: ConfigPath = Path("audiences")
    """The folder for audiences, and for the list of forgotten users."""

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        if list(self.horizons) != sorted(set(self.horizons)):
            raise ValueError("horizons must rise")
        if unknown := [name for name in self.features or () if name not in self.measures]:
            raise ValueError(f'a profile has no "{unknown[0]}". It has {", ".join(self.measures)}')
        for name in (*self.labels, *self.imported):
            if not re.fullmatch(LABEL_NAME, name) or name in self.measures:
                raise ValueError(f"{name!r} cannot name a label. Use letters, digits, _ and -")
        _ = self.rules
        return self

    @cached_property
    def measures(self) -> tuple[str, ...]:
        """Every number that a profile gives."""
        counts = [f"{tally}_{format_duration(h)}" for tally in TALLIES for h in self.horizons]
        return (*counts, *(f"vertical_{name}" for name in counts), *RECENCIES, "frequency")

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        """The measures that the models see."""
        if self.features is not None:
            return tuple(dict.fromkeys(self.features))
        spans = [format_duration(horizon) for horizon in self.horizons]
        chosen = {f"{name}_{span}" for name in ("views", "vertical_clicks") for span in spans}
        chosen |= {f"clicks_{spans[0]}", *RECENCIES, "frequency"}
        chosen |= {f"{tally}_{spans[-1]}" for tally in TALLIES}
        chosen |= {f"vertical_{tally}_{spans[-1]}" for tally in TALLIES[:3]}
        return tuple(name for name in self.measures if name in chosen)

    @cached_property
    def numeric_places(self) -> list[int]:
        return [self.measures.index(name) for name in self.numeric]

    @cached_property
    def multi_valued(self) -> tuple[str, ...]:
        labelled = bool(self.labels or self.imported)
        return (SEQUENCE, PAIRS) * self.sequence + (LABEL_FEATURE,) * labelled

    @cached_property
    def rules(self) -> dict[str, Rule]:
        return {name: Rule(text, self.measures) for name, text in self.labels.items()}

    @property
    def feature_names(self) -> tuple[str, ...]:
        return (*(PREFIX + name for name in self.numeric), *self.multi_valued)

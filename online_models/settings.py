"""The [model] table."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from bidloop_contract.config.section import Section


class ModelSettings(Section):
    """The online models."""

    kind: Literal["fm", "lr", "river"] = "fm"
    """A factorization machine, logistic regression, or the stock River classifier in `river`."""
    delay: Literal["buckets", "fnw", "es-dfm", "naive", "mature", "oracle"] = "buckets"
    """How late conversions are learned. All but "buckets" are baselines to compare with, and
    "oracle" looks ahead, so only a backtest takes it."""
    factors: int = Field(default=8, ge=1, le=64)
    """The FM's factors per value."""
    keep_negatives: float = Field(default=1.0, ge=0.001, le=1.0)
    """The share of negative examples to learn from. Predictions are corrected for it."""
    drift: float = Field(default=1e-7, ge=0, le=0.1)
    """The variance that a weight gains per unit of evidence. Higher follows change faster."""
    campaign_drift: float = Field(default=1e-4, ge=0, le=0.1)
    """The same for a campaign's own weights."""
    river: str | None = None
    """With kind = "river", one of River's classifiers, such as "linear_model.LogisticRegression",
    or your own class, pipeline or function that makes one, such as "team.models:pipeline"."""
    river_arguments: dict[str, Any] = {}
    """Its keyword arguments."""
    river_input: Literal["one-hot", "raw"] = "one-hot"
    """Whether it gets { "site=news": 1, "floor>=0.5": 1 } or { "site": "news", "floor": 0.7 }."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the factors' start and which negatives are kept."""

    @model_validator(mode="after")
    def _river_is_named(self) -> Self:
        if (self.kind == "river") != (self.river is not None):
            raise ValueError(
                'kind = "river" goes with river = "linear_model.LogisticRegression" or another '
                "classifier's name. Set both or neither"
            )
        if self.kind == "river" and self.delay != "buckets":
            raise ValueError('a stock River classifier learns only with delay = "buckets"')
        return self

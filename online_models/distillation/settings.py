"""The [net] table."""

from typing import Annotated

from pydantic import Field

from bidloop_contract.config.section import Section

_Width = Annotated[int, Field(ge=1, le=1024)]


class NetSettings(Section):
    """The distilled net."""

    sample: int = Field(default=65_536, ge=256, le=4_000_000)
    """How many of the latest examples of each kind a snapshot carries."""
    hidden: tuple[_Width, ...] = Field(default=(64, 32), min_length=1, max_length=4)
    """The widths of the hidden layers. Changing them starts the net afresh."""
    embedding: int = Field(default=8, ge=1, le=64)
    """The width of a value's embedding. Changing it starts the net afresh."""
    max_embeddings: int = Field(default=4096, ge=1, le=1_000_000)
    """How many values get an embedding: the most frequent. Others have only online weights."""
    passes: float = Field(default=1.0, gt=0, le=100)
    """How many examples are drawn for training, per example that is new since the last snapshot."""
    rate: float = Field(default=0.003, gt=0, le=1)
    """AdamW's step size."""
    l2: float = Field(default=0.1, ge=0, le=1)
    """AdamW's weight decay."""
    dropout: float = Field(default=0.0, ge=0, le=0.9)
    """The share of hidden units left out of each training row."""
    click_weight: float = Field(default=1.0, ge=0, le=100)
    """How much a click example counts in the shared layers. At 0 the net leaves clicks alone."""
    conversion_weight: float = Field(default=1.0, ge=0, le=100)
    """The same for a closed delay bucket."""
    value_weight: float = Field(default=0.25, ge=0, le=100)
    """The same for an order's value."""
    calibrate: bool = True
    """Correct a lasting gap between predictions and closed labels."""
    slimming: float = Field(default=0.0002, ge=0, le=0.001)
    """The share of log loss that pruning and half precision may cost. 0 turns both off."""

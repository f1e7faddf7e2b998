"""The names of heads and outputs. One that belongs to a goal has its name after a dot."""

from collections.abc import Mapping
from typing import Any

P_CLICK = "p_click"
P_CONVERSION = "p_conversion"
P_VIEW_CONVERSION = "p_view_conversion"
P_STEP = "p_step"
"""A head and no output: the chance of a later step, given the step before."""
VALUE = "value"
EXPECTED_VALUE = "expected_value"


def of_goal(kind: str, goal: str) -> str:
    """
    >>> of_goal(VALUE, "purchase"), of_goal(VALUE, "")
    ('value.purchase', 'value')
    """
    return f"{kind}.{goal}" if goal else kind


def kind_of(name: str) -> str:
    return name.partition(".")[0]


def expected_conversions(outputs: Mapping[str, Any]) -> Any:
    """Of an impression, by the plain outputs. A factor that is absent is left out.

    >>> expected_conversions({"p_click": 0.5, "p_conversion": 0.5, "p_view_conversion": 0.25})
    0.375
    """
    click, conversion = outputs.get(P_CLICK), outputs.get(P_CONVERSION)
    if click is None or conversion is None:
        return conversion if click is None else click
    if P_VIEW_CONVERSION not in outputs:
        return click * conversion
    return click * conversion + (click * -1.0 + 1.0) * outputs[P_VIEW_CONVERSION]


def expected_value(outputs: Mapping[str, Any]) -> Any:
    conversions = expected_conversions(outputs)
    return conversions * outputs[VALUE] if VALUE in outputs else conversions

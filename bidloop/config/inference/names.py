"""The words by which logs and their columns say what they are."""

import re

from bidloop_contract.events.kinds import Kind

CLICKED = (
    r"^(?:(?:is|was|has|did|ad|user|n|nb|num|total)_)*(?:click|clicks|clicked|clk)"
    r"(?:_(?:on|the|an|ad|flag|label|count|through))*$"
)
CONVERTED = (
    r"^(?:(?:is|was|has|did|n|nb|num|total)_)*"
    r"(?:attributed|conversions?|convert(?:ed)?|conv|install(?:ed|s)?|purchase[ds]?|sale|booked)"
    r"(?:_(?:flag|label|count))?$"
)
VALUE = r"value|revenue|amount|sales?|total|payout|gmv"
ORDER_FACTS = rf"{VALUE}|order|transaction|^event(?:_name|_type)?$"
"""What only a conversion has."""
ID = r"^(?:(?:auction|request|req|bid|imp|impression|click)_?)?(?:id|uuid)$"
NOT_THE_ID = r"user|uid|device|cookie|ip|order|event|campaign|url|agent"
LOADER = (
    r"airbyte|fivetran|sdc|dlt|etl|elt|dw|dwh|loaded|load|inserted|emitted|extracted|synced"
    r"|exported|imported|updated|modified|processed|partitiontime|partitiondate"
)
"""What a pipeline adds on the way to the warehouse."""

_WORDS = {
    Kind.CONVERSION: "conv|conversion|converted|order|install|purchase|postback|sale|lead|signup"
    "|deal|booking|transaction",
    Kind.CLICK: "click|clk",
    Kind.IMPRESSION: "imp|impr|impression|view|show|display|win|served",
}


def kind_in(text: str) -> Kind | None:
    words = re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    found = (
        k for k, names in _WORDS.items() if any(re.fullmatch(f"({names})s?", w) for w in words)
    )
    return next(found, None)

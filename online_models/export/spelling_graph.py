"""Gives each category its one spelling, as `feature_text.spelled` does in training.

Every value meets one regular expression. The slower steps run only on those that it picks.
"""

import re

from onnx import TensorProto

from bidloop_contract.events.feature_text import (
    ENDS_IN_ZERO,
    PADDING,
    WHOLE_WITH_ZEROS,
    WITHOUT_ZEROS,
    synonyms,
)
from online_models.export.graph import Graph

_UNCHANGED = " "  # no spelling is padded


def add_spelling(graph: Graph, texts: str, missing: tuple[str, ...], campaign: int) -> str:
    """`campaign` is the column of `texts` that holds it, or -1."""
    words = synonyms(missing)
    patterns = [f"[{PADDING}].*|.*[{PADDING}]", ENDS_IN_ZERO, *map(_literal, words)]
    odd = graph.add("RegexFullMatch", texts, pattern=f"(?s:{'|'.join(patterns)})")
    any_odd = graph.add("ReduceMax", odd, keepdims=0)
    respelling, leaving = Graph("respelling_"), Graph("leaving_")
    places = respelling.add("NonZero", odd)
    rows = respelling.add("Transpose", places)
    values = respelling.add("GatherND", texts, rows)
    is_name = respelling.add("Equal", respelling.add("Gather", places, 1), campaign)
    values = _respelled(respelling, values, is_name, words)
    return graph.add(
        "If",
        any_odd,
        then_branch=respelling.branch(
            respelling.add("ScatterND", texts, rows, values), TensorProto.STRING
        ),
        else_branch=leaving.branch(leaving.add("Identity", texts), TensorProto.STRING),
    )


def _respelled(graph: Graph, values: str, is_name: str, words: dict[str, str]) -> str:
    values = _first_match(graph, values, f"(?s)[^{PADDING}](?:.*[^{PADDING}])?")
    whole = graph.add("RegexFullMatch", values, pattern=WHOLE_WITH_ZEROS)
    fraction = graph.add("RegexFullMatch", values, pattern=ENDS_IN_ZERO)
    number = graph.add("Or", whole, graph.add("And", fraction, graph.add("Not", is_name)))
    values = graph.add("Where", number, _first_match(graph, values, WITHOUT_ZEROS), values)
    synonym = graph.add(
        "LabelEncoder",
        values,
        keys_strings=[word.encode() for word in words],
        values_strings=[word.encode() for word in words.values()],
        default_string=_UNCHANGED,
    )
    return graph.add("Where", graph.add("Equal", synonym, [_UNCHANGED]), values, synonym)


def _first_match(graph: Graph, values: str, pattern: str) -> str:
    """Or "". One more value always matches, or the result could have no columns."""
    values = graph.add("Concat", values, ["1"], axis=0)
    matches = graph.add("Tokenizer", values, tokenexp=pattern, mark=0, mincharnum=1, pad_value="")
    return graph.add("Slice", graph.add("Gather", matches, 0, axis=1), [0], [-1])


def _literal(word: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", word)

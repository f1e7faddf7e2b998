"""Rules about users, such as "spend_7d > 100 and clicks_1d[shoes] >= 1 or gold"."""

import difflib
import operator
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from bidloop_contract.arrays import Array

LABEL_NAME = r"[^\W\d][\w-]{0,63}"

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_TEST = re.compile(
    rf"\s*(?P<negated>not\s+)?(?P<name>{LABEL_NAME})(?:\[(?P<of>[^\]]+)\])?"
    r"(?:\s*(?P<sign>[<>=!]=|[<>])\s*(?P<bound>-?\d+(?:\.\d+)?))?"
    r"\s*(?:$|(?<=\s)(?P<link>and|or)\s)"
)


class Test(NamedTuple):
    name: str
    of: str | None
    """The vertical or campaign in brackets."""
    sign: str | None
    """None if `name` is a label."""
    bound: float
    negated: bool


class Rule:
    """Tests joined by `and`, which binds tighter, and `or`. A bare name asks for a label."""

    def __init__(self, text: str, measures: Collection[str]) -> None:
        """Raises a ValueError that says where the text is wrong."""
        self._alternatives: list[list[Test]] = [[]]
        at, link = 0, "and"
        while link:
            found = _TEST.match(text, at)
            if not found:
                raise ValueError(
                    f"the rule cannot be read from {text[at:].strip()!r} on. Write it like "
                    '"spend_7d > 100 and clicks_1d[shoes] >= 1"'
                )
            if link == "or":
                self._alternatives.append([])
            name, of, sign, bound, negated = found.group("name", "of", "sign", "bound", "negated")
            test = Test(name, of, sign, float(bound or 0), bool(negated))
            _check(test, measures)
            self._alternatives[-1].append(test)
            at, link = found.end(), found["link"]

    def holds(
        self, measure: Callable[[str, str | None], Array], has_label: Callable[[str], Array]
    ) -> Array:
        def passes(test: Test) -> Array:
            if test.sign is None:
                return has_label(test.name) ^ test.negated
            passed: Array = _COMPARISONS[test.sign](measure(test.name, test.of), test.bound)
            return passed ^ test.negated

        each = [np.all([passes(test) for test in tests], axis=0) for tests in self._alternatives]
        return np.asarray(np.any(each, axis=0))


def _check(test: Test, measures: Collection[str]) -> None:
    if test.sign is None:
        if test.of or test.name in measures:
            raise ValueError(f'"{test.name}" needs a comparison, such as {test.name} > 0')
        return
    own = [name for name in measures if not name.startswith("vertical_")]
    if test.name not in own:
        close = difflib.get_close_matches(test.name, own, n=1)
        hint = f'Did you mean "{close[0]}"?' if close else f"There are: {', '.join(own)}"
        raise ValueError(f'a profile has no "{test.name}". {hint}')
    if test.name == "frequency" and not test.of:
        raise ValueError('"frequency" needs a campaign, such as frequency[shoes]')
    if test.name.startswith("since_") and test.of:
        raise ValueError(f'"{test.name}" is not kept by vertical')

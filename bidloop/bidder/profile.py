"""One user's history, as the features of a bid."""

import math
from typing import Any

import numpy as np

from bidloop.bidder.scoring.rows import Array, Row, flat, text_for
from bidloop_contract.config.history import LABEL_FEATURE, PAIRS, PREFIX, SEQUENCE, HistorySettings
from bidloop_contract.events.feature_text import spelled
from bidloop_contract.profiles.acts import tag_of
from bidloop_contract.profiles.reading import (
    Reading,
    cohort_token,
    pair_token,
    token,
    verticals_taken_up,
)


class Profile:
    """For one request, on one thread. Get it from `Profiles.get`."""

    def __init__(self, settings: HistorySettings | None, record: Array, now_s: float) -> None:
        """`record` is an array of one. Without `settings` there are no features yet."""
        self._settings, self._record = settings, record
        self._now_s, self._table = int(now_s), dict[int, _Table]()

    def features(self, ad: Row, request: Row, now_s: float | None = None) -> dict[str, Any]:
        """The history features for this ad. Score with them, and log them with the impression."""
        settings = self._settings
        if settings is None:
            return {}
        table = self._at(now_s)
        vertical, campaign = (_text(ad, request, n) for n in (settings.vertical or "", "campaign"))
        features = table.of_user | table.of_ad(tag_of(vertical), tag_of(campaign))
        if settings.sequence:
            features[PAIRS] = [pair_token(tag, tag_of(vertical)) for tag in table.taken_up]
            if settings.cohort and not features[SEQUENCE]:
                cohort = [_text(ad, request, name) for name in settings.cohort]
                features[SEQUENCE] = [cohort_token(cohort)]
        return features

    def has(self, label: str) -> bool:
        """Whether the user has a label or is in a published audience."""
        if self._settings is None:
            return False
        table = self._at(None)
        if label not in table.labels:
            table.labels[label] = bool(table.reading.has(label)[0])
        return table.labels[label]

    def views_today(self, campaign: str, now_s: float | None = None) -> int:
        """Impressions of a campaign since midnight UTC, over all bidders."""
        return self._at(now_s).today.get(tag_of(campaign), 0) if self._settings else 0

    def _at(self, now_s: float | None) -> "_Table":
        assert self._settings
        self._now_s = self._now_s if now_s is None else int(now_s)
        if self._now_s not in self._table:
            self._table = {self._now_s: _Table(self._settings, self._record, self._now_s)}
        return self._table[self._now_s]


class _Table:
    """The features for every ad at once: a row for each tag in the profile, and one for others."""

    def __init__(self, settings: HistorySettings, record: Array, now_s: int) -> None:
        verticals, campaigns = record["verticals"][0], record["campaigns"][0]
        tags = np.zeros((2, max(len(verticals), len(campaigns)) + 1), np.uint32)
        tags[0, : len(campaigns)], tags[1, : len(verticals)] = campaigns, verticals
        self._rows = [{tag: row for row, tag in enumerate(own)} for own in tags.tolist()]
        self.reading = reading = Reading(settings, record, now_s)
        self.of_user: dict[str, Any] = {}
        self._of_ad: list[tuple[str, bool, list[float]]] = []
        for name, column in reading.features(*tags).items():
            values = column.tolist()
            if math.isnan(values[0]):
                continue
            if name.startswith("vertical_") or name == "frequency":
                self._of_ad.append((PREFIX + name, name == "frequency", values))
            else:
                self.of_user[PREFIX + name] = values[0]
        self.labels = {name: bool(held[0]) for name, held in reading.labels().items()}
        if self.labels:
            self.of_user[LABEL_FEATURE] = [name for name in self.labels if self.labels[name]]
        if settings.sequence:
            recent = reading.recent()[0]
            self.of_user[SEQUENCE] = [token(code) for code in recent.tolist() if code]
            self.taken_up = [tag for tag in verticals_taken_up(recent).tolist() if tag]
        self.today = dict(zip(campaigns.tolist(), reading.views_today()[0].tolist(), strict=True))

    def of_ad(self, vertical: int, campaign: int) -> dict[str, float]:
        rows = self._rows[1].get(vertical, -1), self._rows[0].get(campaign, -1)
        return {name: values[rows[by_campaign]] for name, by_campaign, values in self._of_ad}


def _text(ad: Row, request: Row, name: str) -> str:
    value = flat(ad).get(name, flat(request).get(name))
    return spelled(text_for(name, value), name=name == "campaign")

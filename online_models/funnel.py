"""The online models together: P(click), P(conversion | click) and value, over shared features."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, Float32s
from online_models.delay import DelayBuckets, Feedback, delay_method
from online_models.heads import Batch, Head, HeadScores, KalmanHead
from online_models.kalman import SHOWN, VARIANCE, WEIGHT
from online_models.layout import Field, IndexSource, Layout
from online_models.settings import ModelSettings
from online_models.slot_table import SlotTable
from online_models.stock import StockHead
from online_models.teacher import HEADS, Link, Teacher, TeacherHead
from online_models.value import ValueModel

_REMEMBERED_ORDERS = 10_000.0
_EVENTS_PER_UPKEEP = 4096
_LEAST_GUESS, _SUREST_GUESS = 1e-4, 0.1


@dataclass(frozen=True)
class Outcome:
    scores: Float32s
    """[m, 3]: the asked events' scores, in the order of HEADS. NaN for none."""
    hazards: Float32s
    """[m, K]: their hazard in each bucket. NaN with a baseline."""
    heads: Mapping[str, HeadScores]


class Funnel:
    def __init__(
        self, layout: Layout, settings: ModelSettings, min_count: int, *, clicks: bool, buckets: int
    ) -> None:
        """Without `clicks` there is no click model, and with no `buckets` neither of the others."""
        self.table = SlotTable(layout, min_count)
        self._layout, self._settings = layout, settings
        self._heads: list[Head] = []
        self._click = self._add_head(Link.LOGISTIC) if clicks else None
        self._delay = delay_method(settings.delay, self._add_head, buckets) if buckets else None
        self._value = ValueModel(layout, settings, buckets) if buckets else None
        self._heads += [self._value.head] if self._value else []
        self._delays = np.zeros((2, buckets))
        """Per bucket, clicks at risk and first orders, over all campaigns."""
        self._events = self._kept_up = 0
        conversion = self._delay.heads[0].link if self._delay else Link.HAZARD
        self._links = Link.LOGISTIC, conversion, Link.LOG

    def look_up(
        self, features: Array, times: Array, sighted: Array, texts: Array, draws: Array
    ) -> Batch:
        """Find events' rows. Those `sighted` are new traffic, and bring their `texts`."""
        table = self.table
        rows = table.look_up(features, times, sighted, texts)
        for head in self._heads:
            head.reserve(len(table.slot_of))
        return Batch(rows, table.slot_of.take(rows[:, 0]) + 1, features, table.key_of, draws)

    def run(self, batch: Batch, said: Feedback) -> Outcome:
        self._events += len(said.asked)
        asked = int(np.count_nonzero(said.asked))
        scores = np.full((asked, len(HEADS)), np.nan, np.float32)
        hazards = np.full((asked, self._delays.shape[1]), np.nan, np.float32)
        heads = {}
        if self._click:
            heads["p_click"] = self._click.run(batch, said.asked, said.clicked)
        if self._delay and self._value:
            heads["p_conversion"] = self._delay.run(batch, said)
            heads["value"] = self._value.run(batch, said)
            buckets, converted_in = said.bucket[said.closes], said.converted_in[said.closes]
            np.add.at(self._delays[0], buckets[converted_in >= buckets], 1.0)
            np.add.at(self._delays[1], buckets[converted_in == buckets], 1.0)
        for name, result in heads.items():
            scores[:, HEADS.index(name)] = result.asked[:, 0]
        if isinstance(self._delay, DelayBuckets):
            hazards = np.exp(heads["p_conversion"].asked.clip(-np.inf, 30))
            total = sum(hazards.T[1:], start=hazards[:, 0])
            scores[:, 1] = np.log(np.maximum(total, np.finfo(np.float32).tiny))
        return Outcome(scores, hazards, heads)

    def predictions(self, scores: Array) -> Array:
        columns = np.ascontiguousarray(scores.T)
        predicted = [link.predict(c) for link, c in zip(self._links, columns, strict=True)]
        return np.stack(predicted, axis=1)

    def upkeep(self) -> None:
        """What is done on the clock's grid and not per event. On thin traffic it sits out."""
        if self._events - self._kept_up < min(self._events // 16, _EVENTS_PER_UPKEEP):
            return
        self._kept_up = self._events
        segments = self._segments()
        for head in self._own_heads():
            head.adapt_priors(self.table.slot_of)
        if self._value:
            at_risk, orders = self._delays
            left = np.cumprod(1 - np.append(0, orders / (at_risk + 1))[:-1])
            chances = self._bucket_hazards(segments) * left
            self._value.refresh(segments, chances / chances.sum(axis=1, keepdims=True))
            self._delays *= _REMEMBERED_ORDERS / max(self._delays[1].sum(), _REMEMBERED_ORDERS)

    def forget_stale(self) -> Array:
        """One sweep for values that are no longer seen. Returns the rows that it freed."""
        if self._settings.kind == "river":  # its weights would stay, and pass to other values
            return np.empty(0, np.int32)
        self._forget(rows := self.table.sweep())
        return rows

    def expect_change(self, name: str, row: int | None, change: float) -> None:
        """A rate has moved by the log `change`: for one row's value, or for all traffic."""
        head = self._click if name == "p_click" else self._delay and self._delay.heads[0]
        if isinstance(head, KalmanHead):
            head.unsettle(row, change)

    def expect_other_delays(self) -> None:
        """Let the next labels share the conversions out among the buckets anew."""
        if self._delay and isinstance(head := self._delay.heads[0], KalmanHead):
            variances = head.model.weights.shared[:, VARIANCE]
            variances[variances > 0] += head.priors.bucket_variance

    def forget_weekdays(self) -> None:
        """Where conversions are uploaded at night, today's clicks have had none all day long.
        The conversion model would blame that on the weekday."""
        if self._delay and isinstance(head := self._delay.heads[0], KalmanHead):
            for field in self._layout.having(IndexSource.WEEKDAY):
                head.clear(self.table.rows_of(field))

    def guess_buckets(self, chances: Array, variances: Array) -> None:
        """Start the last buckets, which have not closed, at these chances of a first order."""
        head = self._delay.heads[0] if self._delay else None
        if not isinstance(head, KalmanHead) or head.link is not Link.HAZARD:
            return
        shared, closed = head.model.weights.shared, self._delays.shape[1] - len(chances)
        at_risk, orders = self._delays[:, :closed]
        # The score differs by click, so the guess is scaled as the closed buckets' weights are.
        weights = np.exp([0, *shared[1:closed, WEIGHT]])
        unit = (orders.sum() + 1) / max(at_risk @ weights, 1)
        left = np.prod(1 - orders / (at_risk + 1))
        hazards = -np.diff(np.log(np.maximum(left - np.append(0, chances).cumsum(), left / 4)))
        shared[closed:, WEIGHT] = np.log(np.maximum(hazards / unit, _LEAST_GUESS))
        shared[closed:, VARIANCE] = variances.clip(_SUREST_GUESS, head.priors.bucket_variance)
        shared[closed:, SHOWN] = 0

    def blank_is_free(self, segments: Array) -> Array:
        """Whether a conversion without a value is worth nothing in these campaigns."""
        assert self._value is not None
        return self._value.payers.blank_is_free.take(segments)

    def teacher(self) -> Teacher:
        rows = self.table.rows_in_use()
        slots = self.table.slot_of[rows]
        segments = slots[slots <= self._layout.fields[0].rare_slot] + 1
        heads = {"p_click": self._click.scorer(rows)} if self._click else {}
        shares = np.zeros((len(segments), 0), np.float32)
        if self._delay and self._value:
            heads["p_conversion"] = conversion = self._delay.heads[0].scorer(rows)
            if isinstance(self._delay, DelayBuckets):
                hazards = self._bucket_hazards(segments)
                shares = (hazards / hazards.sum(axis=1, keepdims=True)).astype(np.float32)
                if conversion.copied:
                    heads["p_conversion"] = _shifted(conversion, np.log(hazards.sum(axis=1)))
            value = self._value.head.scorer(rows)
            if not np.isnan(value.bias):
                shifts = self._value.common_shift + self._value.shifts[segments]
                heads["value"] = _shifted(value, shifts)
        return Teacher(self._layout, slots, self.table.vocabulary(), heads, shares)

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for head in self._heads:
            if isinstance(head, StockHead):
                digest.update(head.digest)
                continue
            state = head.state()
            state["rows"] = self.table.slot_of[state["rows"]]
            for array in state.values():
                digest.update(array.tobytes())
        if self._value:
            digest.update(np.float64(self._value.common_shift).tobytes())
            digest.update(self._value.shifts.tobytes())
        return digest.hexdigest()

    def state(self) -> dict[str, Any]:
        return {
            "fields": [vars(field) for field in self._layout.fields],
            "table": self.table.state(),
            "heads": [head.state() for head in self._heads],
            "value": self._value and self._value.state(self._all_segments()),
            "delays": self._delays,
            "events": [self._events, self._kept_up],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fields go by name: one that the state lacks starts afresh, and no other weight moves."""
        earlier = Layout(tuple(map(Field.from_json, state["fields"])))
        gone = self.table.restore(state["table"], earlier)
        for head, saved in zip(self._heads, state["heads"], strict=True):
            head.reserve(len(self.table.slot_of))
            head.restore(saved, earlier)
        if self._value:
            self._value.restore(state["value"], self._all_segments())
        self._delays = state["delays"]
        self._events, self._kept_up = state["events"]
        if self._settings.kind != "river":
            self._forget(gone)

    def _forget(self, rows: Array) -> None:
        slots: Array = self.table.slot_of[rows]
        segments = slots[self._layout.fields[0].holds(slots)] + 1
        for head in self._own_heads():
            head.forget(rows, segments)
        if self._value:
            self._value.forget(segments)
        self.table.release(rows)

    def _add_head(self, link: Link, buckets: int = 1, fake_negatives: bool = False) -> Head:
        head: Head
        if self._settings.kind == "river":
            head = StockHead(self._settings, self.table, link, buckets)
        else:
            head = KalmanHead(self._layout, self._settings, link, buckets, None, fake_negatives)
        head.reserve(len(self.table.slot_of))
        self._heads.append(head)
        return head

    def _own_heads(self) -> list[KalmanHead]:
        return [head for head in self._heads if isinstance(head, KalmanHead)]

    def _segments(self) -> Array:
        """0 for no campaign, and then those of the campaigns in use."""
        campaigns = self.table.rows_of(self._layout.fields[0])
        return np.concatenate([[0], self.table.slot_of[campaigns] + 1])

    def _all_segments(self) -> Array:
        return np.append(self._segments(), self._layout.fields[0].rare_slot + 1)

    def _bucket_hazards(self, segments: Array) -> Array:
        """[c, K]: each bucket's hazard for a score of zero. Where the conversion model knows no
        buckets, the common rates stand in, which have the right proportions."""
        head = self._delay.heads[0] if self._delay else None
        if isinstance(head, KalmanHead) and head.link is Link.HAZARD:
            _, shared, offsets = head.model.weights
            common = shared[:, WEIGHT] + shared[:, SHOWN]
            common[0] = 0
            own = offsets[segments % len(offsets), :, WEIGHT]  # one bucket has no offsets
            hazards: Array = np.exp(common + own)
            return hazards
        at_risk, orders = self._delays
        closed = (at_risk > 0) | (np.arange(len(at_risk)) == 0)
        return np.tile(closed * (orders + 0.01) / (at_risk + 1), (len(segments), 1))


def _shifted(scorer: TeacherHead, shifts: Array) -> TeacherHead:
    """Add a shift per campaign. The first, for none, goes into the bias."""
    weights = scorer.weights.copy()
    weights[: len(shifts)] += shifts - shifts[0]
    return replace(scorer, bias=scorer.bias + float(shifts[0]), weights=weights)

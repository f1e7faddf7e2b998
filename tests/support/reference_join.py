"""The join, one instant and one event at a time, with dicts. Slow and plain on purpose."""

from collections import Counter

from bidloop_contract.config.goals import Goals
from bidloop_contract.events.kinds import Kind


class ReferenceJoin:
    """`facts` are (due, fact, id, ...) and `fates` count (kind, fate)."""

    def __init__(self, events, join, until):
        self.join, self.facts, self.fates = join, [], Counter()
        self.closes = Goals.of(join).heads[0].closes
        self.impressions, self.clicks, self.waiting = {}, {}, []
        self.memory, self.clicked_ids = max(join.memory, join.click_window), {}
        events = self.with_arrivals(events)
        for now in range(min([e["arrival"] for e in events], default=0), until + 1):
            for kind in Kind:
                arriving = [e for e in events if e["arrival"] == now and e["kind"] == kind]
                self.handle(kind, arriving, now)
                self.handle(kind, [], now)  # one of them may have made a waiting click a repeat
            self.close(now)
        self.fates.update((event["kind"], "waiting") for event in self.waiting)

    def with_arrivals(self, events):
        latest, arriving = {}, []
        for event in events:
            kind, received = event["kind"], event["received"]
            earliest = latest.get(kind, received) - self.join.reorder
            latest[kind] = max(latest.get(kind, received), received)
            arriving.append(event | {"arrival": max(received, earliest)})
            self.fates[kind, "late"] += received < earliest
        return arriving

    def handle(self, kind, arriving, now):
        events = [event for event in self.waiting if event["kind"] == kind] + arriving
        self.waiting = [event for event in self.waiting if event["kind"] != kind]
        for event in events:
            if fate := getattr(self, kind)(event, now):
                self.fates[kind, fate] += 1
            else:
                self.waiting.append(event)

    def impression(self, event, now):
        if event["id"] in self.impressions:
            return "duplicate"
        self.impressions[event["id"]] = event | {"clicked": 0}
        self.facts.append((now, "IMPRESSION", event["id"]))
        return "used"

    def click(self, event, now):
        id, shown = event["id"], self.impressions.get(event["id"])
        if id in self.clicked_ids:
            return "duplicate"
        if not shown and not event["has_features"]:
            return None
        happened = min(event["time"], event["arrival"])
        if shown:
            shown_at = min(shown["time"], shown["arrival"])
            delay = min(happened - shown_at, event["arrival"] - shown["arrival"])
            if delay <= self.join.click_window:
                happened = max(happened, shown_at)
            elif event["has_features"]:
                shown = None
            else:
                return "outside_window"
        observable = event["observable"] and (not shown or shown["observable"])
        self.clicks[id] = event | {"joined": now, "observable": observable, "orders": {}}
        self.clicks[id] |= {"time": happened, "first": None, "paid": None, "revenue": 0}
        self.clicked_ids[id] = now
        if shown:
            shown["clicked"] = 1
        self.facts.append((now, "CLICK" if shown else "LONE_CLICK", id))
        return "used"

    def conversion(self, event, now):
        if not (click := self.clicks.get(event["id"])):
            return None
        if min(event["time"], event["arrival"]) - click["time"] > self.join.conversion_window:
            return "outside_window"
        value, is_goal = event["value"], event["event"] == self.join.goal
        is_refund = (value or 0) < 0
        order = event["time"], event["event"], value
        if event["event_id"]:
            order = event["event_id"], event["event"], value if is_refund else None
        if order in click["orders"]:
            return "duplicate"
        click["orders"][order] = True
        if is_goal and not is_refund and not click["first"]:
            bucket = sum(click["joined"] + close < now for close in self.closes)
            click["first"] = bucket, value
            if click["observable"]:
                self.facts.append((now, "CONVERSION", event["id"], bucket))
        was_free = click["first"] and not click["first"][1]
        if value and (is_goal or is_refund or was_free):
            click["revenue"] += value
            click["paid"] = click["paid"] or (None if is_refund else value)
        return "used"

    def close(self, now):
        expired = now - self.join.grace
        self.fates.update((e["kind"], "unmatched") for e in self.waiting if e["arrival"] <= expired)
        self.waiting = [event for event in self.waiting if event["arrival"] > expired]
        for id, shown in list(self.impressions.items()):
            if now == shown["arrival"] + self.join.click_window:
                self.facts.append((now, "CLICK_LABEL", id, shown["clicked"]))
            if now == shown["arrival"] + self.memory:
                del self.impressions[id]
        kept = max(self.memory, self.closes[-1])
        self.clicked_ids = {id: at for id, at in self.clicked_ids.items() if now < at + kept}
        for id, click in list(self.clicks.items()):
            for bucket, close in enumerate(self.closes):
                last = close == self.closes[-1]
                if now == click["joined"] + close and click["observable"]:
                    converted_in, value = click["first"] or (None, None)
                    value = click["paid"] or value
                    revenue = click["revenue"] if last and value is not None else None
                    self.facts.append((now, "BUCKET", id, bucket, converted_in, value, revenue))
            if now == click["joined"] + self.closes[-1]:
                del self.clicks[id]

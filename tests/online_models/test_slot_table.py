import numpy as np
import polars as pl
import pytest
from sklearn.utils import murmurhash3_32

from agents.joiner.encoding import encode
from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import FeatureNames, Kind
from online_models.layout import NO_SLOT
from online_models.slot_table import SWEEPS_TO_FORGET, SlotTable
from streams.frames import EVENT_SCHEMA, feature_schema

NAMES = FeatureNames(categorical=("site",), numeric=("floor",), multi_valued=("tags",))


class Table:
    """Slots for columns of plain values."""

    def __init__(self, **settings):
        self.plan = Plan.of(tuple(Kind), NAMES, features=FeatureSettings(max_values=3, **settings))
        self.table = SlotTable(self.plan.layout, self.plan.features.min_count)
        self.fields = {field.name: field for field in self.plan.layout.fields}

    def indexes(self, name, sighted=True, **columns):
        columns = {k if k in EVENT_SCHEMA else f"features.{k}": v for k, v in columns.items()}
        frame = pl.DataFrame(columns, schema_overrides=dict(EVENT_SCHEMA) | feature_schema(NAMES))
        zero = pl.lit(0, pl.Int64)
        frame = frame.with_columns(id=pl.lit("a"), received=zero, time=pl.coalesce("^time$", zero))
        events = encode(self.plan.joining, Kind.IMPRESSION, frame, keep_ids=False)
        rows = self.table.look_up(
            events.features, events.time, np.full(len(events), sighted), events.texts
        )
        field, column = self.fields[name], self.plan.layout.column_of(name)
        slots = self.table.slot_of[rows[:, column : column + field.width]]
        special = {field.missing_slot: "missing", field.rare_slot: "rare", NO_SLOT: None}
        named = [[special.get(slot, slot - field.offset) for slot in row] for row in slots.tolist()]
        return named if field.width > 1 else [row[0] for row in named]

    def usage(self, name):
        return next(field for field in self.table.usage() if field["name"] == name)

    def sweep(self, times):
        for _ in range(times):
            self.table.release(self.table.sweep())


def index_of(text, size=2**18):
    return murmurhash3_32(text, positive=True) % size


def test_a_slot_is_the_hash_modulo_the_fields_own_size():
    indexes = Table(sizes={"site": 1000}).indexes("site", site=["news", "漢字", "", None])
    assert indexes == [index_of("news", 1000), index_of("漢字", 1000), "missing", "missing"]


def test_collisions_are_measured_and_an_exact_field_has_none():
    values = [f"value-{n}" for n in range(700)]
    table = Table(size=1000)
    taken = len(set(table.indexes("site", site=values, campaign=values)))
    assert table.usage("site")["collision_rate"] == (700 - taken) / 700 > 0.2
    assert len(set(table.indexes("campaign", campaign=values))) == 700
    assert table.usage("campaign") == {
        "name": "campaign",
        "size": 1000,
        "in_use": 700,
        "collision_rate": 0,
    }
    assert sorted(table.table.vocabulary()["campaign"]) == sorted(values)


def test_a_full_exact_field_says_so_and_shares_no_slot():
    table = Table(sizes={"campaign": 2})
    assert table.indexes("campaign", campaign=list("abcd"))[2:] == ["rare", "rare"]
    assert table.usage("campaign")["collision_rate"] == 0.5


def test_a_rare_value_is_held_back_until_new_traffic_has_shown_it_often_enough():
    table = Table(min_count=3)
    assert table.indexes("site", sighted=False, site=["x"] * 5) == ["rare"] * 5
    assert table.indexes("site", site=["x"] * 4) == ["rare", "rare", index_of("x"), index_of("x")]


def test_stale_values_are_forgotten_and_their_neighbours_are_still_found():
    table, names = Table(sizes={"campaign": 8}), list("abcdefgh")
    before = table.indexes("campaign", campaign=names, site=names)
    table.sweep(SWEEPS_TO_FORGET)
    assert table.usage("site")["in_use"] == 8
    table.indexes("campaign", campaign=names[4:], site=names[4:])
    table.sweep(1)
    assert table.usage("site")["in_use"] == 4
    assert table.indexes("campaign", sighted=False, campaign=names) == ["rare"] * 4 + before[4:]
    assert set(table.indexes("campaign", campaign=list("wxyz"))) == set(before[:4])
    assert sorted(table.table.vocabulary()["campaign"]) == list("efghwxyz")


def test_a_multi_valued_field_takes_its_first_values():
    a, b, c = map(index_of, "abc")
    indexes = Table().indexes("tags", tags=[["a", "b", "c", "d"], [], None, ["c"]])
    assert indexes == [[a, b, c], [None] * 3, [None] * 3, [c, None, None]]


def test_numbers_are_bucketed_as_float32():
    floors = [-1, 0.1, np.nextafter(0.1, 0), 0.0999, 5, float("inf"), float("nan"), None]
    indexes = Table(edges={"floor": (0.1, 5)}).indexes(
        "floor", floor=[f and float(f) for f in floors]
    )
    assert indexes == [0, 1, 1, 0, 2, 2, "missing", "missing"]
    assert len(set(Table().indexes("floor", floor=[-2.0, 0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 1e6]))) == 8


def test_hour_and_weekday_are_utc():
    monday_at_five, sunday_before_1970 = 4 * DAY + 5 * HOUR, -3 * DAY - 1
    times = [monday_at_five, sunday_before_1970]
    assert Table().indexes("time.hour", time=times) == [5, 23]
    assert Table().indexes("time.weekday", time=times) == [0, 6]


def test_a_cross_has_a_slot_per_combination():
    table = Table(crosses=[["campaign", "site"]])
    indexes = table.indexes("campaign*site", campaign=list("aabba"), site=list("xyxyx"))
    assert len(set(indexes)) == 4
    assert indexes[0] == indexes[4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crosses": [["site", "tags"]]}, 'crosses names "tags"'),
        ({"sizes": {"sight": 10}}, 'sizes names "sight"'),
        ({"hierarchy": [["campaign", "advertiser"]]}, 'names "advertiser"'),
        ({"edges": {"floor": [2, 1]}}, "must be finite and rise"),
        ({"size": 2**28, "crosses": [["site", "floor"]]}, "the limits are"),
    ],
)
def test_features_that_cannot_be_laid_out_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Table(**settings)

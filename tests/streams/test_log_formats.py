"""Each ordinary variant of a clean log gives the clean log's events."""

import pytest

from bidloop import backtest
from streams.files import text
from tests.support.formats import VARIANTS, as_json_lines, as_parquet
from tests.support.logs import FUNNEL, as_csv, funnel_rows, micros, read, write_files

ROWS = funnel_rows()


def files_of(variant):
    return {f"{name}.log": VARIANTS.get(variant, as_csv)(rows) for name, rows in ROWS.items()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), FUNNEL, files_of("clean"))


@pytest.mark.slow
def test_the_clean_log_gives_the_values_that_were_written(clean):
    assert (clean.rejections, clean.warnings) == ([], [])
    for name in ("site", "country", "floor", "tags"):
        assert clean.column("impression", f"features.{name}") == [
            row[name] for row in ROWS["impressions"]
        ]
    assert clean.column("impression", "time") == [micros(r["time"]) for r in ROWS["impressions"]]
    orders = sorted(ROWS["conversions"], key=lambda row: row["time"])
    assert clean.column("conversion", "value") == [row["value"] for row in orders]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_clean_events(tmp_path, clean, variant):
    found = read(tmp_path, FUNNEL, files_of(variant))
    assert found.rejections == []
    assert found.events() == clean.events()
    guessed = {"cp1252": "Set encoding", "spreadsheet days": "Set time_format"}.get(variant)
    assert all(guessed in warning for warning in found.warnings) if guessed else not found.warnings
    assert bool(found.warnings) == bool(guessed)


@pytest.mark.parametrize("variant", ["clean", "crlf", "cr", "utf-16", "zstd", "json lines"])
def test_it_does_not_matter_where_blocks_end(tmp_path, clean, variant, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1021)
    found = read(tmp_path, FUNNEL, files_of(variant))
    assert (found.events(), found.rejections) == (clean.events(), [])


def test_folders_globs_and_files_named_twice(tmp_path, clean):
    shown = ROWS["impressions"]
    files = files_of("clean") | {
        "shown/day=2/part-10.csv": as_csv(shown[200:]),
        "shown/day=1/part-9.parquet": as_parquet(shown[:200]),
        "shown/_SUCCESS": "",
        "shown/.part.crc": "x",
    }
    config = FUNNEL.replace('"impressions.*"', '"shown", "shown/**/*.csv"')
    assert read(tmp_path, config, files).events() == clean.events()


@pytest.mark.parametrize("write", [as_csv, as_json_lines])
def test_one_file_that_mixes_the_kinds(tmp_path, clean, write):
    empty = dict.fromkeys([*ROWS["impressions"][0], "value"])
    mixed = [empty | row | {"type": name[:4].upper()} for name in ROWS for row in ROWS[name]]
    mixed.append(mixed[0] | {"type": "bid"})
    config = FUNNEL
    for name in ROWS:
        config = config.replace(f'["{name}.*"]', f'"all"\nonly = {{ type = "{name[:4]}" }}')
    found = read(tmp_path, config, {"all": write(mixed) + '{"a,,,,,,,,,,,,,\n'})
    assert found.events() == clean.events()
    assert len(found.rejections) == 1
    assert found.warnings == ["only and skip leave out 1 rows of all."]


@pytest.mark.slow
def test_variants_give_the_clean_counts_and_weights(tmp_path):
    results = []
    for variant in ("clean", "decimal commas", "json lines, nested", "parquet, floats", "xlsx"):
        config = FUNNEL + '[publish]\nevery = "never"'
        write_files(tmp_path / variant, files_of(variant) | {"bidloop.toml": config})
        summary = backtest(tmp_path / variant / "bidloop.toml").summary
        results.append((summary["events"], summary["weights_sha256"]))
    assert results[0][0]["conversion"]["used"] == len(ROWS["conversions"])
    assert results == results[:1] * len(results)

"""Bad rows are noted and passed over. What cannot be read safely stops, and names the cause."""

import bz2
import gzip
import lzma

import pytest
import zstandard
from pydantic import ValidationError

from bidloop_contract.errors import InputError
from tests.support.formats import zipped
from tests.support.logs import micros, read, sources_of

CLICKS = '[clicks]\nfiles = ["c*.csv"]\nconverted_at = "at"\nfeatures = ["site"]\n'
ORDERS = '[clicks]\nfiles = "c.csv"\n[conversions]\nfiles = "o.csv"\n'
T = "2024-03-20T10:00:00Z"
HEADER = "id,time,at,site\n"
GOOD = "".join(f"g{n},{T},,news\n" for n in range(3))


def orders(folder, lines, config="", header="id,time,value"):
    rows = "".join(f"g{n}{header[2]}{T}{header[2]}{line}\n" for n, line in enumerate(lines))
    return read(folder, ORDERS + config, {"c.csv": HEADER + GOOD, "o.csv": f"{header}\n{rows}"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("secret,yesterday,,news", 'column "time" is not a time'),
        ("secret,2024-02-30 10:00:00,,news", "does not exist"),
        ("secret,,,news", 'column "time" holds no time'),
        ("secret,1.71E+12,,news", "has rounded"),
        (f"secret,{T},soon,news", 'column "at" is not a time'),
        (f",{T},,secret", 'column "id" holds no id'),
        (f"null,{T},,secret", "holds no id"),
        (f"${{AUCTION_ID}},{T},,secret", "holds no id"),
        (f"00000000-0000-0000-0000-000000000000,{T},,secret", "holds no id"),
        (f"1.0E+19,{T},,secret", "has rounded"),
        (f"{'x' * 257},{T},,secret", "longer than 256 bytes"),
        (f"secret,{T},,news, weather", "more than 4 cells"),
        (f'secret,{T},,"news', "quote"),
        (f'secret,{T},,"news" today', "quote"),
        (f"secret,{T},,{'x' * 2**20}", "longer than 1 MiB"),
        ("secret,2099-01-01T00:00:00Z,,news", "in the future"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_noted_by_its_line_and_the_rest_is_read(tmp_path, line, problem):
    before = f'Title\n\n{HEADER}q,{T},,"two\nlines"\n'
    found = read(tmp_path, CLICKS, {"c.csv": f"{before}{line}\n{GOOD}"})
    (rejection,) = found.rejections
    assert (rejection.source, rejection.position, rejection.kind) == ("c.csv", 6, "click")
    assert rejection.reason == ("future" if "future" in problem else "invalid")
    assert problem in rejection.problem
    assert "secret" not in rejection.problem
    assert found.column("click", "id") == ["q", "g0", "g1", "g2"]


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    found = read(tmp_path, CLICKS, {"c.csv": f'{HEADER}a,{T},,"tv\n{GOOD}b,{T},,tv 32"\n'})
    assert found.column("click", "id") == ["g0", "g1", "g2", "b"]
    assert [r.position for r in found.rejections] == [2]


def test_quotes_are_text_in_a_tab_separated_file_that_does_not_escape_them(tmp_path):
    text = f'{HEADER}a,{T},,"Big" sale\nb,{T},,32" tv\n'.replace(",", "\t")
    found = read(tmp_path, CLICKS, {"c.csv": text})
    assert found.column("click", "features.site") == ['"Big" sale', '32" tv']


def test_short_rows_are_read_but_a_row_that_is_cut_off_is_not(tmp_path):
    short = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}a,{T}\n{GOOD}"})
    assert short.column("click", "features.site") == [None, "news", "news", "news"]
    assert "fewer cells" in short.warnings[0]
    cut = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}{GOOD}a,{T},2024-03-2"})
    assert cut.problems() == [(5, "the row is cut off by the end of the file")]


@pytest.mark.parametrize("last", ['"news', '"news\n', '"news\n\n'])
def test_an_open_quote_at_the_end_of_the_file_is_noted(tmp_path, last):
    found = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}{GOOD}a,{T},,{last}"})
    assert found.problems() == [(5, "the row has a quote that is not closed properly")]


def test_bad_rows_are_noted_however_many_batches_they_fill(tmp_path, monkeypatch):
    monkeypatch.setattr("streams.files.text.BLOCK_LINES", 1)
    found = read(tmp_path, CLICKS, {"c.csv": HEADER + GOOD + "a,soon,,x\n" * 3})
    assert [r.position for r in found.rejections] == [5, 6, 7]


def test_a_wide_row_is_noted_beside_a_short_one(tmp_path):
    found = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}a,{T},,x,\nb,{T},\n{GOOD}"})
    assert found.problems() == [(2, "the row has more than 4 cells (check its quotes)")]
    assert found.column("click", "id") == ["b", "g0", "g1", "g2"]


def test_quotes_after_a_space_or_within_a_cell(tmp_path):
    found = read(tmp_path, CLICKS, {"c.csv": f'{HEADER}a,{T},, "x, ""y"""\nb,{T},,32" tv\n'})
    assert found.column("click", "features.site") == ['x, "y"', '32" tv']


@pytest.mark.parametrize(
    ("header", "row"),
    [(HEADER, f"a,{T},,%s\n"), ("\n", f'{{"id": "a", "time": "{T}", "at": null, "site": "%s"}}\n')],
)
def test_a_stray_byte_in_utf8_names_the_encoding_and_then_costs_only_its_row(tmp_path, header, row):
    files = {"c.csv": (header + row % "café").encode() + (row % "café").encode("latin-1")}
    assert 'With "utf-8", only the rows' in read(tmp_path, CLICKS, files).warnings[0]
    found = read(tmp_path, CLICKS + 'encoding = "utf-8"', files)
    assert found.column("click", "features.site") == ["café"]
    assert found.problems() == [(3, 'column "site" is garbled (set encoding)')]


def test_a_file_that_starts_as_ascii_goes_on_as_utf8(tmp_path):
    last = f"a,{T},,café\n"
    content = (HEADER + GOOD * 12_000 + last).encode() + last.encode("cp1252")
    found = read(tmp_path, CLICKS, {"c.csv": content})
    assert found.column("click", "features.site")[-1] == "café"
    assert found.problems() == [(36_003, 'column "site" is garbled (set encoding)')]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_the_encoding_of_a_single_row_is_found(tmp_path, encoding):
    found = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}a,{T},,café".encode(encoding)})
    assert found.column("click", "features.site") == ["café"]


def test_a_plain_file_with_the_name_of_a_compressed_one(tmp_path):
    found = read(tmp_path, CLICKS.replace(".csv", ".gz"), {"c.gz": HEADER + GOOD})
    assert found.column("click", "id") == ["g0", "g1", "g2"]


def test_a_named_encoding(tmp_path):
    files = {"c.csv": f"{HEADER}a,{T},,новости\n".encode("cp1251")}
    found = read(tmp_path, CLICKS + 'encoding = "cp1251"', files)
    assert (found.column("click", "features.site"), found.warnings) == (["новости"], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r'no file matches "c\*.csv"'),
        ({"c.csv": ""}, "the logs are empty"),
        ({"c.csv": HEADER}, "hold no events"),
        ({"c.csv": "id,time,at,sites\n" + GOOD}, 'no column "site".*Did you mean "sites"'),
        ({"c.csv": GOOD}, "If the file has no header"),
        ({"c.csv": "id,time,at,site,site\n"}, 'columns 4 and 5 are both "site"'),
        ({"c.csv": HEADER + GOOD, "c2.csv": f"time,at,site\n{T},,a"}, 'c2.csv.*no column "id"'),
        ({"c.csv": "id,when,at,site\n" + GOOD}, 'no column "time".*Set time = '),
        ({"c.csv": HEADER + GOOD + "a,x,,\n" * 4}, 'line 5: column "time".*4 of 7 rows'),
        ({"c.csv": HEADER + "a,03/04/2024 10:00:00,,x"}, 'line 2.*"03/04/2024".*time_format'),
        ({"c.csv": HEADER + "a,20110112,,x"}, "a day or an hour.*time_format"),
        ({"c.csv": gzip.compress((HEADER + GOOD).encode())[:-9]}, "damaged or cut off"),
        ({"c.csv": zstandard.compress((HEADER + GOOD).encode())[:-3]}, "damaged or cut off"),
        ({"c.csv": bz2.compress((HEADER + GOOD).encode())[:-3]}, "damaged or cut off"),
        ({"c.csv": lzma.compress((HEADER + GOOD).encode())[:-3]}, "damaged or cut off"),
        ({"c.csv": zipped(HEADER + GOOD)[:-30]}, "damaged or cut off"),
        ({"c.csv": b"PAR1 and then nothing"}, "damaged or cut off"),
        ({"c.csv": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"}, "none of the formats"),
        ({"c.csv": '{"id": "a", "time": 1,}'}, "not valid JSON: trailing comma"),
        ({"c.csv": f'{{"id": "a", "time": "{T}", "at": null}}'}, 'no column "site"'),
    ],
)
def test_a_log_that_cannot_be_used_says_why(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CLICKS, files)


def test_too_few_or_too_many_names_for_a_file_without_a_header(tmp_path):
    for names in ('"id", "time", "at"', '"x", "id", "time", "at", "y"'):
        with pytest.raises(InputError, match="its rows have 4 cells"):
            read(tmp_path, CLICKS.replace('"site"', "") + f"columns = [{names}]", {"c.csv": GOOD})


def test_a_json_key_that_first_comes_late_is_read(tmp_path):
    lines = [f'{{"id": "{n}", "time": "{T}", "site": "a"}}' for n in range(1500)]
    lines.append(f'{{"id": "z", "time": "{T}", "site": "a", "at": "{T}"}}')
    assert read(tmp_path, CLICKS, {"c.csv": "\n".join(lines)}).column("conversion", "id") == ["z"]


def test_tables_cannot_be_joined_without_ids_or_told_apart_without_a_filter(tmp_path):
    with pytest.raises(InputError, match=r'o.csv: there is no column "id".*\[conversions\]'):
        read(tmp_path, ORDERS, {"c.csv": HEADER + GOOD, "o.csv": f"click,time\ng0,{T}\n"})
    with pytest.raises(InputError, match="Tell the kinds apart with only"):
        read(tmp_path, ORDERS.replace("o.csv", "c.csv"))


@pytest.mark.parametrize(
    ("lines", "config", "values"),
    [
        (['"1,234"', "2.5"], "", [1234, 2.5]),
        (['"1,234"', '"2,5"', "1.000"], "", [1.234, 2.5, 1000]),
        (['"1,234"'], 'decimal = ","', [1.234]),
        (["1.234", "(5)", "−2", "N/A", ""], "", [1.234, -5, -2, None, None]),
        (["1250"], "value_scale = 0.01", [12.5]),
        (['"1 234,5 €"', "3 €"], "", [1234.5, 3]),
    ],
)
def test_numbers(tmp_path, lines, config, values):
    assert orders(tmp_path, lines, config).column("conversion", "value") == values


@pytest.mark.parametrize(
    ("line", "header"), [('"1,234"', "id,time,value"), ("1.234", "id;time;value")]
)
def test_a_number_that_can_be_read_two_ways_names_the_setting(tmp_path, line, header):
    with pytest.raises(
        InputError, match=r'line 2, column "value".*Set decimal under \[conversions'
    ):
        orders(tmp_path, [line], header=header)


def test_currencies(tmp_path):
    lines, header = ["10,USD", "10,eur", "10,", "10,JPY", ",CHF"], "id,time,value,currency"
    found = orders(tmp_path, lines, "[currencies]\nUSD = 1\nEUR = 1.25", header)
    assert found.column("conversion", "value") == [10, 12.5, 10, None]
    assert "the currency JPY" in found.rejections[0].problem
    assert "the currency JPY" in found.warnings[0]
    with pytest.raises(InputError, match=r"\(EUR, JPY, USD\). Add a \[currencies\]"):
        orders(tmp_path, lines, header=header)
    with pytest.raises(InputError, match="has a currency sign"):
        orders(tmp_path, ["$5", "£5"])


def test_a_price_that_cannot_be_read_is_unknown_and_its_event_stays(tmp_path):
    prices = ["2,EUR", "2,JPY", "0,JPY", "${AUCTION_PRICE},EUR", "-1,EUR"]
    text = "id,time,at,site,price,currency\n" + "".join(f"a,{T},,x,{p}\n" for p in prices)
    found = read(tmp_path, CLICKS + "[currencies]\nEUR = 2", {"c.csv": text})
    assert (found.column("click", "price"), found.rejections) == ([4, None, 0, None, None], [])
    assert len(found.warnings) == 2


def test_what_an_export_may_have_changed_is_warned_of(tmp_path):
    found = read(tmp_path, CLICKS, {"c.csv": f"{HEADER}4.0,20/03/2024 10:00,,7.0\n"})
    assert found.column("click", "id") == ["4"]
    assert found.column("click", "time") == [micros(T)]
    assert found.column("click", "features.site") == ["7"]
    for sign in ('ids that end in ".0"', "without seconds"):
        assert any(sign in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("sites", "sign"),
    [
        (["US", "us"], "differ only in case"),
        (["cafe\u0301"], "separate accents"),
        (["1.0E+19"], "has rounded"),
        ([""] * 20, "is empty"),
    ],
)
def test_categories_stay_as_they_are_written_but_odd_ones_are_warned_of(tmp_path, sites, sign):
    found = read(tmp_path, CLICKS, {"c.csv": HEADER + "".join(f"a,{T},,{s}\n" for s in sites)})
    assert found.column("click", "features.site") == [site or None for site in sites]
    assert sign in found.warnings[0]


def test_a_column_that_the_config_seems_to_overlook_is_warned_of(tmp_path):
    assert 'set value = "Revenue"' in orders(tmp_path, ["5"], header="id,time,Revenue").warnings[0]
    assert orders(tmp_path, ["5"], 'value = ""', header="id,time,Revenue").warnings == []


def test_a_two_digit_year_is_warned_of(tmp_path):
    found = read(tmp_path, CLICKS, {"c.csv": HEADER + "a,20-03-24 10:00:00,,x"})
    assert found.column("click", "time") == [micros(T)]
    assert "two-digit year" in found.warnings[0]


def test_a_json_number_keeps_its_point_beside_text_with_a_comma(tmp_path):
    lines = [f'{{"id": "g0", "time": "{T}", "value": {value}}}' for value in ('"2,5"', "1.234")]
    for config in ("", 'decimal = ","'):
        found = read(tmp_path, ORDERS + config, {"c.csv": HEADER + GOOD, "o.csv": "\n".join(lines)})
        assert found.column("conversion", "value") == [2.5, 1.234]


def test_a_table_without_offsets_beside_one_with_them_is_warned_of(tmp_path):
    files = {"c.csv": HEADER + GOOD, "o.csv": "id,time\ng0,2024-03-20 18:00:00"}
    assert "Set timezone under [conversions]" in read(tmp_path, ORDERS, files).warnings[0]
    zoned = read(tmp_path, ORDERS + 'timezone = "Asia/Shanghai"', files)
    assert (zoned.column("conversion", "time"), zoned.warnings) == ([micros(T)], [])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[impressions]\n[conversions]", "no clicks"),
        ("[clicks]", "no outcome"),
        (CLICKS + 'timezone = "Mars/Olympus"', "not a time zone"),
        (CLICKS + 'time_format = "dd/MM/yyyy"', "does not spell a date"),
        (CLICKS + 'encoding = "zip"', "is no encoding"),
        (CLICKS + 'separator = "::"', "one ASCII character"),
        (CLICKS + 'numeric = ["at"]', "is the outcome"),
        (CLICKS + 'numeric = ["site"]', "each feature once"),
        (CLICKS + '[impressions]\nnumeric = ["site"]', "one type under"),
        (CLICKS + 'preset = "adjust"', r'"adjust" for \[conversions\]'),
    ],
)
def test_settings_are_checked(config, message):
    with pytest.raises(ValidationError, match=message):
        sources_of(config)

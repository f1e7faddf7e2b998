"""The ways in which people and programs write the same rows."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import zipfile
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import openpyxl
import polars as pl
import zstandard

from tests.support.logs import as_csv, micros

BERLIN = ZoneInfo("Europe/Berlin")


def as_json_lines(rows, change=dict, **options):
    return "".join(json.dumps(change(row), default=str, **options) + "\n" for row in rows)


def nested(row):
    features = {k: v for k, v in row.items() if k in ("site", "country", "floor", "tags")}
    return {k: v for k, v in row.items() if k not in features} | {"features": features or None}


def as_parquet(rows, *changes):
    buffer = io.BytesIO()
    pl.DataFrame(rows).with_columns(changes).write_parquet(buffer, row_group_size=64)
    return buffer.getvalue()


def as_workbook(rows):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes on this export"])
    sheet = book.create_sheet("Data")
    for row in ([], ["Export"], [], list(rows[0])):
        sheet.append(row)
    for row in rows:
        cells = row | {"time": row["time"].replace(tzinfo=None)}
        sheet.append([",".join(v) if isinstance(v, list) else v for v in cells.values()])
    book.save(buffer)
    return buffer.getvalue()


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", content)
    return buffer.getvalue()


def timed(spell):
    return lambda rows: as_csv(rows, time=spell)


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def in_two(rows, pack):
    content = as_csv(rows).encode()
    return pack(content[:999]) + pack(content[999:])


VARIANTS = {
    "tabs": lambda rows: as_csv(rows, delimiter="\t"),
    "semicolons": lambda rows: as_csv(rows, delimiter=";"),
    "bars": lambda rows: as_csv(rows, delimiter="|"),
    "all quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "crlf": lambda rows: as_csv(rows).replace("\n", "\r\n"),
    "cr": lambda rows: as_csv(rows).replace("\n", "\r"),
    "no last line end": lambda rows: as_csv(rows)[:-1],
    "utf-8 with a mark": lambda rows: codecs.BOM_UTF8 + as_csv(rows).encode(),
    "utf-16": lambda rows: as_csv(rows, delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": lambda rows: as_csv(rows).encode("utf-16-be"),
    "utf-32": lambda rows: as_csv(rows).encode("utf-32"),
    "cp1252": lambda rows: as_csv(rows).encode("cp1252"),
    "title": lambda rows: "sep=,\nReport for March, all campaigns\n,,\n\n" + as_csv(rows),
    "empty rows": lambda rows: as_csv(rows).replace("\na", "\n\n,\n  \na") + "\n\n",
    "headers": lambda rows: as_csv(rows, header=lambda name: f" {name.title()} "),
    "padded cells": lambda rows: as_csv(rows, time=lambda t: f" {t} ").replace("\na", "\n a"),
    "trailing separator": lambda rows: as_csv([row | {"": None} for row in rows]),
    "joined end to end": lambda rows: as_csv(rows[:20]) + "\ufeff" + as_csv(rows[20:]),
    "other columns": lambda rows: as_csv([{"x": 1} | dict(reversed(r.items())) for r in rows]),
    "unsorted": lambda rows: as_csv(rows[::-1]),
    "decimal commas": lambda rows: as_csv(rows, number=german, delimiter=";"),
    "thousands": lambda rows: as_csv(rows, number=lambda n: f"${n:,}"),
    "gzip": lambda rows: in_two(rows, gzip.compress),
    "zstd": lambda rows: in_two(rows, zstandard.compress),
    "bzip2": lambda rows: bz2.compress(as_csv(rows).encode()),
    "xz": lambda rows: lzma.compress(as_csv(rows).encode()),
    "zip": lambda rows: zipped(as_csv(rows)),
    "json lines": as_json_lines,
    "json lines, nested": lambda rows: as_json_lines(rows, nested, ensure_ascii=False),
    "json keys": lambda rows: as_json_lines(rows, lambda r: {k.upper(): r[k] for k in r}),
    "json lines, gzip": lambda rows: gzip.compress(as_json_lines(rows).encode()),
    "json document": lambda rows: json.dumps(rows, default=str, indent=2),
    "parquet": as_parquet,
    "parquet, nested": lambda rows: as_parquet([nested(row) for row in rows]),
    "parquet, floats": lambda rows: as_parquet(rows, pl.col(pl.Int64).cast(pl.Float64)),
    "parquet, zoned": lambda rows: as_parquet(
        rows, pl.col("time").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns")
    ),
    "xlsx": as_workbook,
    "no offset": timed(lambda t: f"{t:%Y-%m-%d %H:%M:%S}"),
    "offset": timed(lambda t: t.astimezone(timezone(timedelta(hours=-3.5))).isoformat()),
    "changing offset": timed(lambda t: t.astimezone(BERLIN).isoformat()),
    "epoch seconds": timed(lambda t: micros(t) // 10**6),
    "epoch with a fraction": timed(datetime.timestamp),
    "epoch milliseconds": timed(lambda t: micros(t) // 1000),
    "epoch microseconds": timed(micros),
    "epoch nanoseconds": timed(lambda t: micros(t) * 1000),
    "compact": timed(lambda t: f"{t:%Y%m%d%H%M%S}000"),
    "day first": timed(lambda t: f"{t:%d/%m/%Y %H:%M:%S}"),
    "dotted": timed(lambda t: f"{t:%d.%m.%Y %H:%M:%S}"),
    "month first": timed(lambda t: f"{t.month}/{t.day}/{t:%Y %I:%M:%S %p}"),
    "month's name": timed(lambda t: f"{t:%a, %d %b %Y %H:%M:%S} GMT"),
    "spreadsheet days": timed(lambda t: micros(t) / 86_400e6 + 25_569),
}

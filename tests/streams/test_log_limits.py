"""Damaged and outsized files end in events or in an InputError, quickly and in little memory."""

import gzip
import io
import os
import random
import subprocess
import sys
import time
import zipfile

import openpyxl
import psutil
import pytest
import zstandard

from bidloop.config.inference import guess_config
from bidloop_contract.errors import InputError
from tests.support.formats import VARIANTS
from tests.support.logs import as_csv, funnel_rows, read, write_files

CONFIG = '[impressions]\nfiles = "log"\nclicked = "click"\nfeatures = ["site"]\n'
FUZZ_ROUNDS = int(os.environ.get("BIDLOOP_FUZZ_ROUNDS", "15"))
MEMORY_CAP = 700 << 20


def repeated(start, piece, mebibytes):
    """A small zstd file that unpacks to a large one."""
    frame = zstandard.compress(piece * ((1 << 20) // len(piece)))
    return zstandard.compress(start) + frame * mebibytes


def workbook(far_cell="A3", padding=0):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["click", "site"])
    book.active[far_cell] = 1
    book.save(buffer)
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/padding.xml", bytes(padding))
    return buffer.getvalue()


OUTSIZED = {
    "a line goes on": lambda: repeated(b"click,site\n1,", b"x", 20_000),
    "limit of 1 MiB": lambda: repeated(b'{"click":1,"site":"', b"x", 20_000),
    "2,000 columns": lambda: b"click,site" + b",x" * 400_000 + b"\n1,a\n",
    "nested more than 32 deep": lambda: b'{"click":1,"site":' + b"[" * 900_000 + b"\n",
    "document may have": lambda: repeated(b"[", b'{"click":1},', 20_000),
    "a sheet spans more": lambda: workbook(far_cell="XFD1048576"),
    "it unpacks to more": lambda: workbook(padding=300 << 20),
    "rows read from log are bad": lambda: repeated(b"click,site\n", b"x," * 500 + b"\n", 20_000),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", OUTSIZED)
def test_a_limit_refuses_under_a_memory_cap(tmp_path, message):
    """The files unpack to as much as 20 GB, so reading on would break the cap on CPU time too."""
    write_files(tmp_path, {"log": OUTSIZED[message](), "bidloop.toml": CONFIG})
    command = [sys.executable, "-m", "bidloop", "check", tmp_path / "bidloop.toml"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.status() != psutil.STATUS_ZOMBIE:
                assert process.memory_info().rss < MEMORY_CAP
                assert process.cpu_times().user < 40
                time.sleep(0.01)
        finally:
            process.kill()
        assert message in process.stderr.read()
    assert process.returncode == 2


def damaged(content, draw):
    content = bytearray(content)
    odd = [
        b'"',
        b"\n",
        b"\r",
        b",",
        b"\t",
        b"\0",
        b"\xff",
        b"{",
        b"]",
        b"\\",
        b"-",
        b"9" * 30,
        b" ",
    ]
    for _ in range(draw.choice([1, 2, 5, 20])):
        at = draw.randrange(len(content) + 1) if draw.random() < 0.8 else draw.randrange(40)
        end = at + draw.choice([0, 1, 1, 1, 7, 60])
        copied = content[draw.randrange(len(content) + 1) :][:20]
        content[at:end] = draw.choice([b"", draw.choice(odd), draw.randbytes(end - at), copied])
    return bytes(content[: draw.randrange(len(content) + 1)] if draw.random() < 0.1 else content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        *("plain", "tabs", "decimal commas", "utf-16", "day first", "gzip", "zstd", "zip"),
        *("json lines", "json document", "parquet", "xlsx"),
    ],
)
def test_seeded_damage_never_crashes_a_reader(tmp_path, variant):
    rows = [row | {"click": n % 2} for n, row in enumerate(funnel_rows(25)["impressions"])]
    content = VARIANTS.get(variant, as_csv)(rows)
    content = content.encode() if isinstance(content, str) else content
    config = CONFIG + 'numeric = ["floor"]\nmulti_valued = ["tags"]\ntimezone = "Europe/Berlin"'
    assert len(read(tmp_path, config, {"log": content}).frames["impression"]) == 25
    for seed in range(FUZZ_ROUNDS):
        write_files(tmp_path, {"log": damaged(content, random.Random(seed))})
        try:
            found = read(tmp_path, config)
            assert found.frames["impression"]["id"].null_count() == 0
            if seed % 10 == 0:
                guess_config([str(tmp_path / "log")])
        except InputError as error:
            assert "log" in str(error), f"seed {seed}"
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


def test_a_flood_of_empty_lines_is_passed_over(tmp_path):
    content = gzip.compress(b"click,site\n" + b"\n" * 200_000 + b"1,a\n")
    assert read(tmp_path, CONFIG, {"log": content}).column("impression", "features.site") == ["a"]

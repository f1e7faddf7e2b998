"""Logs as warehouses and lakes keep them."""

import gzip
import io
import json
import zipfile

import fsspec
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from bidloop_contract.errors import InputError
from tests.support.forms import write_form
from tests.support.kafka import free_port
from tests.support.logs import START, read, write_files
from tests.support.s3 import local_s3

T = "2024-03-20 10:00:00"
CLICKS = {"clicks.csv": f"id,time\na,{T}\nb,{T}\n"}


def orders_at(files, more=""):
    return f'[clicks]\nfiles = "clicks.csv"\n[conversions]\nfiles = "{files}"\n{more}'


def parquet(**columns):
    data = io.BytesIO()
    pl.DataFrame(columns).write_parquet(data)
    return data.getvalue()


def orders(**values):
    return pl.DataFrame({"id": list(values), "time": START, "value": list(values.values())})


def test_columns_in_the_path(tmp_path):
    files = {
        "o/currency=USD/event=in%20app/p.parquet": parquet(id=["a"], time=[T], value=[5]),
        "o/currency=JPY/event=__HIVE_DEFAULT_PARTITION__/p.csv": f"id,time,value\nb,{T},700",
        "o/currency=JPY/event=x/p.json": json.dumps({"id": "b", "time": T, "event": "own"}),
        "o/_temporary/0/p.csv": f"id,time\nz,{T}",
        "o/_SUCCESS": "",
    }
    for pattern in ("o", "o/**", "o/*/*/p.*"):
        config = orders_at(pattern, "[currencies]\nUSD = 1.0\nJPY = 0.01")
        found = read(tmp_path, config, CLICKS | files).frames["conversion"]
        assert found.select("value", "event").rows() == [(7, None), (None, "own"), (5, "in app")]


def test_older_days_may_lack_a_feature_but_not_the_outcome(tmp_path):
    config = '[impressions]\nfiles = "i"\nclicked = "click"\nfeatures = ["site", "os"]'
    files = {"i/1.csv": f"time,click,site\n{T},0,a", "i/2.csv": f"time,click,site,os\n{T},1,b,ios"}
    found = read(tmp_path, config, files)
    assert found.column("impression", "features.os") == [None, "ios"]
    assert 'i/1.csv has no column "os"' in found.warnings[0]
    with pytest.raises(InputError, match=r'i/0.csv: there is no column "click"'):
        read(tmp_path, config, {"i/0.csv": f"time,site\n{T},a"})


def test_any_format_at_any_address(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("o.csv", f"id,time,value\na,{T},3")
    files = {
        "1.gz": gzip.compress(f"id,time,value\na,{T},1".encode()),
        "2.parquet": parquet(id=["a"], time=[T], value=[2]),
        "3.zip": archive.getvalue(),
    }
    with local_s3() as s3:
        for store, folder in ((s3, "s3://bucket/o"), (fsspec.filesystem("memory"), "memory://o")):
            store.pipe({f"{folder}/{name}": data for name, data in files.items()})
            for pattern in (folder, f"{folder}/", f"{folder}/*"):
                found = read(tmp_path, orders_at(pattern), CLICKS)
                assert found.column("conversion", "value") == [1, 2, 3]
        with pytest.raises(InputError, match='no file matches "s3://no-bucket/o"'):
            read(tmp_path, orders_at("s3://no-bucket/o"))


def test_an_address_that_cannot_be_reached_is_named_without_its_password(tmp_path):
    with pytest.raises(InputError, match=r'"ftp://127.0.0.1:\d+/o" cannot be listed') as refusal:
        read(tmp_path, orders_at(f"ftp://me:secret@127.0.0.1:{free_port()}/o"), CLICKS)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "configuration",
    [{}, {"delta.columnMapping.mode": "name"}, {"delta.enableDeletionVectors": "true"}],
)
def test_a_delta_table_gives_only_its_live_rows(tmp_path, configuration):
    rows = orders(a=4000.0, b=2.0, c=3.0).with_columns(event=pl.Series(["a b/c", None, None]))
    write_deltalake(tmp_path / "o", rows, partition_by="event", configuration=configuration)
    table = DeltaTable(tmp_path / "o")
    table.update(updates={"value": "40.0"}, predicate="id = 'a'")
    table.create_checkpoint()
    table.delete("id = 'c'")
    with local_s3() as s3:
        s3.put(str(tmp_path / "o"), "bucket/o", recursive=True)
        for pattern in ("o", "o/**/*.parquet", "s3://bucket/o"):
            found = read(tmp_path, orders_at(pattern), CLICKS).frames["conversion"].sort("id")
            assert found.select("value", "event").rows() == [(40, "a b/c"), (2, None)]


def test_a_delta_log_of_only_adds_and_removes(tmp_path):
    files = {f"o/{n}.parquet": parquet(id=["a"], time=[T], value=[n]) for n in (1, 2)}
    for n, actions in enumerate([[("add", 1)], [("remove", 1), ("add", 2)]]):
        lines = (json.dumps({action: {"path": f"{file}.parquet"}}) for action, file in actions)
        files[f"o/_delta_log/{n:020}.json"] = "\n".join(lines)
    assert read(tmp_path, orders_at("o"), CLICKS | files).column("conversion", "value") == [2]
    (tmp_path / f"o/_delta_log/{0:020}.json").unlink()
    with pytest.raises(InputError, match="is a Delta table that cannot be read"):
        read(tmp_path, orders_at("o"))


@pytest.mark.parametrize(
    ("marker", "form"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, marker, form):
    write_files(tmp_path, CLICKS | {f"o/{marker}": "{}", "o/data/p.csv": f"id,time\na,{T}"})
    with pytest.raises(InputError, match=form):
        read(tmp_path, orders_at("o"))


def test_an_avro_file_that_is_cut_off(tmp_path):
    write_form("avro", orders(a=1.0, b=2.0), tmp_path, "o")
    assert read(tmp_path, orders_at("o.avro"), CLICKS).column("conversion", "value") == [1, 2]
    with pytest.raises(InputError, match="damaged or cut off"):
        read(tmp_path, orders_at("o.avro"), {"o.avro": (tmp_path / "o.avro").read_bytes()[:-20]})

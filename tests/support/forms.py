"""The same frames of events, written in each form that files can have."""

import fastavro
import polars as pl
import pyarrow.parquet as pq

from tests.support.registry import avro_schema

FILE_FORMS = ("csv", "jsonl", "parquet", "s3", "delta", "avro")


def write_form(form, frame, folder, name, s3=None):
    """Returns what `files` should name. S3 and Delta have the day and campaign in the path."""
    path = folder / f"{name}.{form}"
    in_path = ["dt", *({"campaign"} & set(frame.columns))]
    by_day = frame.with_columns(dt=pl.col("time").dt.date())
    if form == "csv":
        frame.with_columns(pl.col(pl.List(pl.String)).list.join("|")).write_csv(path)
    elif form == "jsonl":
        frame.write_ndjson(path)
    elif form == "parquet":
        frame.write_parquet(path)
    elif form == "avro":
        with path.open("wb") as file:
            fastavro.writer(file, avro_schema(frame), frame.iter_rows(named=True), codec="snappy")
    elif form == "delta":
        from deltalake import write_deltalake

        write_deltalake(path, by_day.head(50).with_columns(id=pl.lit("old")), partition_by=in_path)
        write_deltalake(path, by_day, partition_by=in_path, mode="overwrite")
    else:
        pq.write_to_dataset(by_day.to_arrow(), f"bucket/{name}", in_path, filesystem=s3)
        return f"s3://bucket/{name}"
    return str(path)

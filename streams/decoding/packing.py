"""Frames as packed records, each sent to its events' partition."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array
from bidloop_contract.events.packed import pack_rows
from streams.frames import text_buffers
from streams.kafka.outbox import Outbox
from streams.kafka.partitioning import partition_of, partition_of_hashes


def packed(frame: pl.DataFrame) -> Iterator[bytes]:
    """The frame's events in order, in records that a broker takes."""
    frame = frame.drop("position", strict=False)
    return pack_rows(
        len(frame), lambda rows: {key: a for c in frame[rows] for key, a in _arrays(c).items()}
    )


def send_packed(
    outbox: Outbox, topic: str, frame: pl.DataFrame, partitions: int, time_ms: int | None = None
) -> None:
    """Each event to the partition of its auction, within the caller's transaction."""
    homes = homes_of(frame, partitions)
    for home in np.unique(homes).tolist():
        for record in packed(frame.filter(homes == home)):
            outbox.send(topic, record, partition=home, timestamp_ms=time_ms)


def homes_of(frame: pl.DataFrame, partitions: int) -> Array:
    """An attributed conversion goes by its auction's `key`, and any other event by its id."""
    homes = partition_of(frame["id"], partitions)
    if "key" not in frame:
        return homes
    by_key = partition_of_hashes(frame["key"].fill_null(0).to_numpy(), partitions)
    return np.where(frame["key"].is_null().to_numpy(), homes, by_key)


def _arrays(column: pl.Series) -> dict[str, Array]:
    name, arrays = column.name, {}
    if column.has_nulls():
        arrays[f"{name}/null"] = column.is_null().to_numpy()
    if isinstance(column.dtype, pl.List):
        lengths = column.list.len().fill_null(0).to_numpy()
        arrays[f"{name}/lists"] = np.append(0, lengths.cumsum()).astype("<i4")
        column = column.filter(lengths > 0).explode() if lengths.any() else column.explode()[:0]
    if column.dtype == pl.String:
        offsets, data = text_buffers(column)
        arrays[f"{name}/texts"] = (offsets - offsets[0]).astype("<i4")
        return arrays | {name: data[offsets[0] : offsets[-1]]}
    return arrays | {name: column.fill_null(strategy="zero").to_numpy()}

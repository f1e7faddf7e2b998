"""A service's topics as one Parquet file, and back on a broker at the same offsets."""

from contextlib import closing
from itertools import groupby

import polars as pl
from kafka import KafkaAdminClient

from bidloop_contract.kafka.cluster import Cluster, client_options, open_producer
from tests.support.kafka import wait_for

SCHEMA = {
    "topic": pl.String,
    "partition": pl.Int32,
    "offset": pl.Int64,
    "key": pl.Binary,
    "value": pl.Binary,
}


def save_topics(kafka, path):
    with closing(KafkaAdminClient(**client_options(kafka))) as admin:
        names = sorted(name for name in admin.list_topics() if name.startswith(kafka.topic("")))
    with Cluster(kafka) as cluster:
        rows = [
            (record.topic, record.partition, record.offset, record.key, record.value)
            for name in names
            for partition in cluster.partitions(name)
            for record in cluster.read_all(partition)
        ]
    pl.DataFrame(rows, SCHEMA, orient="row").write_parquet(path, compression_level=19)


def restore_topics(kafka, path):
    """Into topics that exist and are empty. Transactions leave the gaps between offsets."""
    options = {"max_request_size": 4 << 20}
    with (
        Cluster(kafka) as cluster,
        closing(open_producer(kafka, **options)) as plain,
        closing(open_producer(kafka, transactional_id="restoring", **options)) as transactional,
    ):
        transactional.init_transactions()
        for (topic, partition), records in pl.read_parquet(path).group_by("topic", "partition"):
            runs = _runs(records.select("offset", "key", "value").rows())
            # Only the parts' reports are written without a transaction, to the very end.
            last_gap = 0 if ".status" in topic or topic.endswith(".control") else 1
            starts = [run[0][0] for run in runs]
            assert starts[0] == 0, f"{topic} does not begin at offset 0"
            for run, following in zip(runs, [*starts[1:], None], strict=True):
                gap = last_gap if following is None else following - run[-1][0] - 1
                assert gap <= 1, f"{topic} holds an aborted transaction"
                if gap:
                    transactional.begin_transaction()
                send = (transactional if gap else plain).send
                sent = [send(topic, value, key, partition=partition) for _, key, value in run]
                assert [future.get(30).offset for future in sent] == [row[0] for row in run]
                if gap:
                    transactional.commit_transaction()
                    _wait_for_marker(cluster, (topic, partition), run[-1][0] + 1)


def _wait_for_marker(cluster, partition, offset):
    wait_for(lambda: cluster.ends([partition])[partition] > offset, "the transaction's marker")


def _runs(rows):
    numbered = groupby(enumerate(rows), lambda pair: pair[1][0] - pair[0])
    return [[row for _, row in run] for _, run in numbered]

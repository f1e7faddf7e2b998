"""A plain Faust agent: impressions wait in a RocksDB Table for their click, then River's LR learns.

python -m benchmarks.peers.faust_table BROKER PREFIX PARTITIONS FOLDER EVENTS
prints its events per CPU-second. It has no conversions, and does not align topics in time.
"""

import asyncio
import os
import sys
import time
from collections import defaultdict, deque
from datetime import datetime, timedelta

import faust
from river import linear_model

WARM_UP = 5000
CLICK_WINDOW = timedelta(minutes=10)


async def main(broker, prefix, partitions, folder, events):
    app = faust.App(
        f"{prefix}-plain",
        broker=f"kafka://{broker}",
        store="rocksdb://",
        datadir=folder,
        topic_partitions=int(partitions),
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    table, model = app.Table("impressions"), linear_model.LogisticRegression()
    closing, marks = defaultdict(deque), []
    inputs = app.topic(f"{prefix}.impressions", f"{prefix}.clicks", key_serializer="raw")

    def handle(event, partition):
        if "features" in event:
            x = dict.fromkeys([event["campaign"], *event["features"].values()], 1)
            model.predict_proba_one(x)
            table[event["id"]] = {"x": x, "clicked": False}
            now, due = datetime.fromisoformat(event["received"]), closing[partition]
            due.append((now + CLICK_WINDOW, event["id"]))
            while due[0][0] <= now:
                if closed := table.pop(due.popleft()[1], None):
                    model.learn_one(closed["x"], closed["clicked"])
        elif shown := table.get(event["id"]):
            table[event["id"]] = shown | {"clicked": True}

    @app.agent(inputs)
    async def learn(stream):
        count = 0
        async for record in stream.events():
            if "id" not in record.value:  # a tick
                continue
            handle(record.value, record.message.partition)
            count += 1
            if count == WARM_UP:
                marks.append(time.process_time())
            if count == WARM_UP + int(events):
                print(int(events) / (time.process_time() - marks[0]), flush=True)
                os._exit(0)

    await app.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

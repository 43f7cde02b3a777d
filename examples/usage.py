"""Keeps the workers' usage records in a JetStream stream, and sums them (`pip install nats-py`).

    python usage.py nats://127.0.0.1:4222 keep       # once: makes the stream
    python usage.py nats://127.0.0.1:4222 2026-12    # that month (UTC), by tenant and model, as CSV
"""

import asyncio
import csv
import json
import sys
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import nats
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy

STREAM, SUBJECTS = "inferry-usage", "llm.usage.v1.>"
DAY = 24 * 3600
COUNTS = ["prompt_tokens", "cached_tokens", "resumed_tokens", "completion_tokens"]


async def keep(js: JetStreamContext) -> None:
    # After an outage a worker sends its latest records again, and the window drops the copies.
    await js.add_stream(name=STREAM, subjects=[SUBJECTS], max_age=400 * DAY, duplicate_window=3600)


async def bill(js: JetStreamContext, month: str) -> None:
    start = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
    end = (start + timedelta(days=31)).replace(day=1)
    config = ConsumerConfig(
        deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_time=start, ack_policy=AckPolicy.NONE
    )
    consumer = await js.add_consumer(STREAM, config)
    records = await js.pull_subscribe_bind(consumer.name, STREAM)
    sums: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    left = consumer.num_pending or 0
    while left > 0:
        for message in await records.fetch(min(left, 1000)):
            left -= 1
            if message.metadata.timestamp >= end:
                left = 0
                break
            record = json.loads(message.data)
            sums[record["tenant"], record["model"]].update(
                {name: record[name] for name in COUNTS}, attempts=1
            )

    columns, table = ["attempts", *COUNTS], csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["tenant", "model", *columns])
    table.writerows([*key, *(sums[key][name] for name in columns)] for key in sorted(sums))


async def main(url: str, command: str) -> None:
    # In deploy/nats/nats.conf, each user has an inbox prefix of its own.
    inbox = f"_INBOX.{urlsplit(url).username or 'usage'}"
    connection = await nats.connect(url, inbox_prefix=inbox, allow_reconnect=False)
    js = connection.jetstream()
    await (keep(js) if command == "keep" else bill(js, command))
    await connection.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))

"""Makes one call for the scenarios' runner, and prints what comes of it: driver.py NATS_URL CALL_FILE"""

import asyncio
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nats

import inferry


def show(line: dict[str, Any]) -> None:
    print(json.dumps(line), flush=True)


async def pending_read(frames: inferry.Stream) -> asyncio.Future[inferry.Frame | None]:
    read = asyncio.ensure_future(anext(frames, None))
    await asyncio.sleep(0)
    return read


async def run(client: inferry.Client, call: dict[str, Any]) -> None:
    whole, stream = {
        "chat": (client.chat, client.stream_chat),
        "completion": (client.complete, client.stream_complete),
        "embedding": (client.embed, client.stream_embed),
    }[call["kind"]]
    job = {"traceparent": call.get("traceparent"), **call["job"]}
    if call.get("whole"):
        show({"type": "result", **asdict(await whole(call["model"], **job))})
        return
    count, frames = 0, stream(call["model"], **job)
    if call.get("impatient"):
        (await pending_read(frames)).cancel()
    async for frame in frames:
        show(asdict(frame))
        count += 1
        if count == call.get("leave_after"):
            if call.get("impatient"):
                read = await pending_read(frames)
                await frames.aclose()
                assert await read is None
            break
        if count == 1 and "pause_ms" in call:
            await asyncio.sleep(call["pause_ms"] / 1000)


async def main(url: str, call: dict[str, Any]) -> None:
    connection = await nats.connect(url, reconnect_time_wait=0.2, max_reconnect_attempts=-1)
    try:
        await run(inferry.Client(connection, tenant=call.get("tenant")), call)
    except inferry.Error as error:
        show({"type": "error", "code": error.code, "kind": error.kind, "message": error.message})
    show({"type": "end"})
    # A cancel must come from the client itself, and not from a closed connection.
    await asyncio.to_thread(sys.stdin.read)
    await connection.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], json.loads(Path(sys.argv[2]).read_bytes())))

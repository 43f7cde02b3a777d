"""Streams an answer that outlives its worker, on the stock NATS client (`pip install nats-py`).

    python recover.py nats://127.0.0.1:4222 MODEL "Why is the sky blue?"

The steps are those of docs/recovery.md, for a chat with no `return_token_ids` that fits one message.
"""

import asyncio
import json
import random
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import nats
from nats.aio.client import Client
from nats.aio.subscription import Subscription

Json = dict[str, Any]

SILENCE, REPLAY_WAIT, RENEW_EVERY, PATIENCE = 3.0, 1.0, 1.0, 30.0  # seconds
MAX_STRIKES = 3


class Failed(Exception):
    """The job can't succeed."""


class Lost(Exception):
    """This attempt is over, but another may succeed."""


class Unheard(Lost):
    """Frames are missing, which a replay may mend."""


class Busy(Lost):
    """The fleet is full, which is not the job's fault."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NoResponders(Lost):
    """Nobody is subscribed."""


class Attempt:
    """One sending of a job, to whichever worker gets it."""

    def __init__(self, bus: Client) -> None:
        self.bus = bus
        self.control = ""
        self.seq = 0
        self.messages = 0
        self.heard_at = time.monotonic()

    async def frames(self, subject: str, job: Json) -> AsyncIterator[Json]:
        """The frames up to `done`, in order and each once."""
        body, wait = job, SILENCE
        while True:
            inbox, before = await self.bus.subscribe(self.bus.new_inbox()), self.messages
            await self.bus.publish(subject, json.dumps(body).encode(), reply=inbox.subject)
            try:
                async for frame in self.read(inbox, wait):
                    yield frame
                return
            except Unheard:
                if not self.control or self.messages == before:
                    raise
                subject, body, wait = self.control, {"op": "replay", "from": self.seq}, REPLAY_WAIT
            finally:
                await inbox.unsubscribe()

    async def read(self, inbox: Subscription, wait: float) -> AsyncIterator[Json]:
        while True:
            try:
                message = await inbox.next_msg(timeout=wait)
            except nats.errors.TimeoutError:
                raise Unheard("the worker is silent") from None
            if (message.headers or {}).get("Status") == "503":
                raise NoResponders("no worker answers")
            if not message.data:
                raise Unheard("the last frame is lost")
            frame, wait = json.loads(message.data), SILENCE
            if "type" not in frame:  # The receipt of a stream that records jobs.
                continue
            self.control = frame.get("control", self.control)
            if frame["type"] == "error" and frame["seq"] <= self.seq:
                kind = Lost if frame["retryable"] or frame["code"] == 410 else Failed
                if frame["code"] == 429:
                    raise Busy(frame["message"], frame.get("retry_after_ms", 0) / 1000)
                raise kind(frame["message"])
            self.messages, self.heard_at = self.messages + 1, time.monotonic()
            if frame["seq"] > self.seq:
                raise Unheard("a frame is lost")
            if frame["seq"] == self.seq and frame["type"] != "ping":
                self.seq += 1
                yield frame
                if frame["type"] == "done":
                    return

    async def tell(self, op: str) -> None:
        if self.control:
            await self.bus.publish(self.control, json.dumps({"op": op}).encode())

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            await self.tell("renew")


async def deltas(bus: Client, subject: str, job: Json) -> AsyncIterator[Json]:
    """A job's deltas, with none lost or repeated, however many workers it takes."""
    job = {**job, "stream": True, "lease_ms": 5000}
    begun: dict[int, Json] = {}
    strikes, patience, is_fresh = 0, PATIENCE, True
    while True:
        attempt, brought_tokens = Attempt(bus), False
        renewing = asyncio.create_task(attempt.renew())
        try:
            async for frame in attempt.frames(subject, {**job, "resume": list(begun.values())}):
                if frame["type"] == "start":
                    job |= {"job_id": frame["id"], "fingerprint": frame["fingerprint"]}
                    # Behind an alias, only this model can go on with the answer.
                    subject = ".".join([*subject.split(".")[:3], frame["model"]])
                elif frame["type"] == "delta":
                    index = frame["index"]
                    choice = begun.setdefault(index, {"index": index, "token_ids": []})
                    choice["token_ids"] += frame.get("token_ids", [])
                    choice["finish_reason"] = frame.get("finish_reason")
                    brought_tokens = True
                    yield frame
            return
        except Lost as loss:
            if brought_tokens:
                strikes, patience = 0, PATIENCE
            elif attempt.seq > 0 and not isinstance(loss, Busy):
                strikes += 1
            pause = random.uniform(0.05, 0.5) + (loss.retry_after if isinstance(loss, Busy) else 0)
            patience -= time.monotonic() - attempt.heard_at + pause
            is_unserved = is_fresh and not attempt.control and isinstance(loss, NoResponders)
            if is_unserved or strikes == MAX_STRIKES or patience <= 0:
                raise Failed(str(loss)) from None
            is_fresh = False
        finally:
            renewing.cancel()
            await attempt.tell("cancel")
        await asyncio.sleep(pause)


async def main(url: str, model: str, question: str) -> None:
    job = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    async with await nats.connect(url, reconnect_time_wait=1) as bus:
        async for delta in deltas(bus, f"llm.v1.chat.{model}", job):
            print(delta.get("text", ""), end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit("usage: recover.py NATS_URL MODEL QUESTION")
    try:
        asyncio.run(main(*sys.argv[1:]))
    except Failed as error:
        sys.exit(f"error: {error}")

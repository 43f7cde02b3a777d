"""One job's use of the NATS connection: inboxes, large bodies and outages."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic

import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from ._decode import decode
from ._error import Error, bad_reply, lost, no_responders
from ._retries import Retries

# Even where the server allows more: a link further on may not, and would be cut.
MAX_PAYLOAD = 1 << 20
HEADER_ROOM = 4096
# The server closes a connection that sends a line of over 4,096 bytes.
SUBJECT = re.compile("[!-~]{1,3072}")
PART_WAIT = 3.0
# After a reconnect, workers may take this long to come back too.
SETTLING = 5.0


class Inbox:
    """Unlike `next_msg`, it spends no task on each message, and loses none to a timeout."""

    def __init__(self, connection: Connection) -> None:
        self._nats, self.subject = connection, connection.new_inbox()
        self._messages: deque[Msg] = deque()
        self._wake = asyncio.Event()

    async def put(self, message: Msg) -> None:
        self._messages.append(message)
        self._wake.set()

    async def get(self, until: float) -> Msg | None:
        if not self._messages:
            self._wake.clear()
            alarm = asyncio.get_running_loop().call_later(until - monotonic(), self._wake.set)
            try:
                await self._wake.wait()
            finally:
                alarm.cancel()
        if self._messages:
            return self._messages.popleft()
        # A refused subscription shows only here, and in lower case.
        refusal = str(self._nats.last_error).lower()
        if "permissions violation" in refusal and self.subject.lower() in refusal:
            raise Error(503, "worker_unavailable", refusal)
        return None


def is_no_responders(message: Msg) -> bool:
    return not message.data and (message.headers or {}).get("Status") == "503"


def checked_subject(subject: str) -> str:
    if not SUBJECT.fullmatch(subject):
        raise bad_reply("it names a subject that can't be used")
    return subject


class Bus:
    def __init__(self, connection: Connection, retries: Retries) -> None:
        self._nats = connection
        self._retries = retries
        self._reconnects = connection.stats["reconnects"]
        self._settled_at = 0.0

    def is_unsettled(self) -> bool:
        if self._reconnects != self._nats.stats["reconnects"]:
            self._reconnects, self._settled_at = self._nats.stats["reconnects"], monotonic() + SETTLING
        return not self._nats.is_connected or monotonic() < self._settled_at

    async def connected(self) -> None:
        """Waits out an outage. What was published meanwhile would be sent when nobody wants it."""
        while not self._nats.is_connected:
            if self._nats.is_closed:
                raise Error(503, "worker_unavailable", "the NATS connection is closed")
            if not self._retries.left():
                raise lost("no NATS server can be reached")
            await asyncio.sleep(0.05)

    async def send_control(self, control: str, op: str) -> None:
        """Whatever is lost here is made up for by the next one, or by the lease."""
        if control and self._nats.is_connected:
            with suppress(nats.errors.Error, OSError):
                await self._nats.publish(control, b'{"op":"%s"}' % op.encode())

    @asynccontextmanager
    async def request(self, subject: str, body: bytes, headers: dict[str, str]) -> AsyncIterator[Inbox]:
        """Publishes a body, in parts if need be, and gives the inbox of its reply."""
        size, offset = max(1, min(self._nats.max_payload, MAX_PAYLOAD) - HEADER_ROOM), 0
        while len(body) > size:
            headers = {**headers, "Inferry-Part": f"{offset}/{len(body)}"}
            if len(body) - offset <= size:
                break
            async with self._send(subject, body[offset : offset + size], headers) as inbox:
                subject = await _next_part_subject(inbox, subject, offset == 0)
            offset += size
        async with self._send(subject, body[offset:], headers) as inbox:
            yield inbox

    @asynccontextmanager
    async def _send(self, subject: str, body: bytes, headers: dict[str, str]) -> AsyncIterator[Inbox]:
        inbox, subscription = Inbox(self._nats), None
        try:
            subscription = await self._nats.subscribe(inbox.subject, cb=inbox.put)
            await self._nats.publish(subject, body, reply=inbox.subject, headers=headers or None)
            yield inbox
        except (nats.errors.Error, OSError) as error:
            raise Error(503, "worker_unavailable", str(error), retryable=not self._nats.is_connected) from error
        finally:
            # So that the worker sees that nobody listens there.
            if subscription:
                with suppress(nats.errors.Error, OSError):
                    await subscription.unsubscribe()


async def _next_part_subject(inbox: Inbox, subject: str, is_first: bool) -> str:
    until = monotonic() + PART_WAIT
    while monotonic() < until:
        if not (message := await inbox.get(until)):
            continue
        if following := (message.headers or {}).get("Inferry-Next-Part"):
            return checked_subject(following)
        if is_no_responders(message):
            raise no_responders(subject) if is_first else lost("the worker is gone")
        if decoded := decode(message.data):
            frame = decoded[1]
            raise frame if isinstance(frame, Error) else bad_reply("it names no subject for the next part")
    raise lost("no worker has taken the job's part")

"""One sending of a job: reads its frames in order, fills gaps by replay, and renews its lease."""

import asyncio
from collections.abc import Callable
from time import monotonic

from ._backlog import Backlog
from ._bus import Bus, Inbox, checked_subject, is_no_responders
from ._decode import decode
from ._error import Error, Lost, NoResponders, lost, no_responders
from ._frames import Done, Frame, Ping, Start
from ._request import Request
from ._retries import Retries

SILENCE = 3.0
REPLAY_WAIT = 1.0
RENEW_EVERY = 1.0
RECONNECT_RETRY = 0.2
# An event loop that wakes this late was blocked, and may not have read what has come.
LATE = 0.5
# A worker slows a stream that has sent 15 MiB since the last `renew`.
RENEW_AFTER_BYTES = 4 << 20
MAX_FRUITLESS_REPLAYS = 3


class Attempt:
    def __init__(
        self, bus: Bus, request: Request, retries: Retries, backlog: Backlog, pass_on: Callable[[Frame, int], None]
    ) -> None:
        self._bus, self._request, self._retries = bus, request, retries
        self._backlog, self._pass_on = backlog, pass_on
        self._renew_every = min(RENEW_EVERY, (request.seconds("lease_ms") or SILENCE) / 3)
        self._is_answered = False  # The current inbox has had something from the worker.
        self._is_done = False
        self.seq = 0
        self.control = ""
        self.is_reading = False
        self.has_stalled = False
        self.is_unanswered = False  # Its worker is silent but still on the bus, so paused and not dead.

    async def run(self, replay_wait: float) -> None:
        """Passes on the frames up to `done`, or until nobody wants them."""
        try:
            request, fruitless = self._request, 0
            async with self._bus.request(request.subject, request.body(), request.headers) as inbox:
                loss = await self._read(inbox, SILENCE)
            while loss:
                if not self._backlog.has_room.is_set():
                    self.has_stalled = True
                    await self._backlog.has_room.wait()
                    self._retries.note_sign_of_life()
                if not self.control or fruitless == MAX_FRUITLESS_REPLAYS or self._backlog.is_closed:
                    raise loss
                before = self.seq
                loss = await self._replay(loss, replay_wait if self.seq else REPLAY_WAIT)
                fruitless = fruitless + 1 if self.seq == before else 0
        finally:
            if not self._is_done:
                await self._bus.send_control(self.control, "cancel")

    async def _replay(self, loss: Lost, wait: float) -> Lost | None:
        """Reads on from a fresh inbox. Raises `loss` if the worker is gone, or no longer has the frames."""
        while True:
            await self._bus.connected()
            is_silent = False
            try:
                async with self._bus.request(self.control, b'{"op":"replay","from":%d}' % self.seq, {}) as inbox:
                    outcome = await self._read(inbox, wait)
                if self._is_answered or not outcome:
                    return outcome
                is_silent = True
                self._retries.excuse(wait - REPLAY_WAIT)
            except NoResponders:
                pass
            except Error as error:
                raise (loss if error.code == 410 else error) from None
            if not (self._bus.is_unsettled() and self._retries.left()):
                self.is_unanswered = is_silent
                raise loss
            wait = REPLAY_WAIT
            await asyncio.sleep(RECONNECT_RETRY)

    async def _read(self, inbox: Inbox, first_wait: float) -> Lost | None:
        """Returns why reading stopped, if a replay may mend that."""
        self._is_answered, self.is_reading = False, True
        silence_end, renewal = monotonic() + first_wait, monotonic() + self._renew_every
        unrenewed, was_late = 0, False
        try:
            # A job that nobody wants is read until it names its control subject, so that it can be cancelled.
            while not (self._is_done or self._backlog.is_closed and self.control):
                if not self._backlog.has_room.is_set():
                    return lost("the reader is too far behind")
                alarm = min(silence_end, renewal)
                message, now = await inbox.get(alarm), monotonic()
                if message and is_no_responders(message):
                    raise no_responders(self._request.subject)
                if message and self._take(message.data):
                    silence_end, was_late = now + SILENCE, False
                    unrenewed += len(message.data)
                    # Before `start`, a worker that doubts whether the caller is still there waits for this.
                    if self.seq == 0:
                        renewal = now
                elif now - alarm >= LATE and not was_late:
                    silence_end, was_late = max(silence_end, now + LATE), True
                elif now >= silence_end:
                    return lost("the worker is silent")
                if (now >= renewal or unrenewed >= RENEW_AFTER_BYTES) and not (
                    self._backlog.is_closed and self.control
                ):
                    renewal, unrenewed = now + self._renew_every, 0
                    self._bus.is_unsettled()  # Dates a reconnect while it is fresh.
                    await self._bus.send_control(self.control, "renew")
            return None
        except Lost as loss:
            return loss
        finally:
            self.is_reading = False

    def _take(self, data: bytes) -> bool:
        """Returns whether the message was the worker's."""
        if not data:
            self._is_answered = True
            raise lost("the answer's last frame is lost")
        if not (decoded := decode(data)):
            return False
        seq, frame = decoded
        self._is_answered = True
        if isinstance(frame, Start | Ping) and frame.control:
            self.control = checked_subject(frame.control)
        if seq > self.seq:
            raise lost(f"the answer's frames are lost from seq {self.seq}")
        if isinstance(frame, Error):
            raise frame
        self._retries.note_sign_of_life()
        if seq == self.seq and not isinstance(frame, Ping):
            self.seq += 1
            self._is_done = isinstance(frame, Done)
            if frame:
                self._pass_on(frame, len(data))
        return True

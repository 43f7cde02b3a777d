"""The task behind a stream: sends the job until its answer is whole."""

import asyncio
from contextlib import suppress
from time import monotonic

from nats.aio.client import Client as Connection

from ._attempt import REPLAY_WAIT, Attempt
from ._backlog import Backlog
from ._bus import SUBJECT, Bus
from ._error import Error, NoResponders, lost, no_responders, too_late
from ._frames import Frame
from ._request import Request
from ._retries import Retries
from ._seen import Seen

# Attempts in a row that may start and bring nothing. The job may be what kills them.
MAX_STRIKES = 3
MAX_REPLAY_WAIT = 8.0
# At the deadline the worker's own error, or its last frame, may be on its way.
DEADLINE_GRACE = 0.1
SERVED_FOR = 60.0

# The event loop holds tasks only weakly, and a job may outlive its reader.
_tasks: set[asyncio.Task[None]] = set()


class Recovery:
    def __init__(
        self, connection: Connection, request: Request, retry_for: float, served: dict[str, float], is_folded: bool
    ) -> None:
        self._connection, self._request, self._served, self._is_folded = connection, request, served, is_folded
        self._retries = Retries(retry_for)
        self._seen = Seen(request.attempt.get("resume"))
        self._backlog = Backlog()
        self._attempt: Attempt | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_left = False
        self._deadline: float | None = None
        self._loss: Error | None = None  # What ended the last attempt that had started.
        self._strikes = 0
        self._replay_wait = REPLAY_WAIT
        self._is_fresh = True
        self._can_continue = True
        self._met_bad_token = False

    async def read(self) -> Frame:
        if not self._is_left:
            self._task = self._task or self._start()
            if frame := await self._backlog.get():
                return frame
        raise StopAsyncIteration

    async def close(self) -> None:
        self._is_left = True
        if self._task and self._stop(self._task):
            await asyncio.wait([self._task], timeout=DEADLINE_GRACE)

    def abandon(self) -> None:
        """For a finalizer, which may run in any thread, or after the event loop has closed."""
        self._is_left = True
        if self._task and not self._task.done():
            with suppress(RuntimeError):
                self._task.get_loop().call_soon_threadsafe(self._stop, self._task)

    def _start(self) -> asyncio.Task[None]:
        """The job runs in a task of its own, so that its lease does not depend on the reader's pace."""
        task = asyncio.create_task(self._run())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        if timeout := self._request.seconds("timeout_ms"):
            self._deadline = monotonic() + timeout
            alarm = asyncio.get_running_loop().call_later(timeout + DEADLINE_GRACE, self._stop, task, too_late())
            task.add_done_callback(lambda _: alarm.cancel())
        return task

    def _stop(self, task: asyncio.Task[None], error: Error | None = None) -> bool:
        """Returns whether the task is about to end, and is not waiting to learn where its cancel goes."""
        was_open = not self._backlog.is_closed
        self._backlog.close(error)
        if self._attempt and self._attempt.is_reading and not self._attempt.control:
            return False
        if was_open:
            task.cancel()
        return not task.done()

    async def _run(self) -> None:
        try:
            if not self._request.model or not SUBJECT.fullmatch(self._request.subject):
                raise no_responders(self._request.subject)
            self._retries.reset()
            bus = Bus(self._connection, self._retries)
            while not self._backlog.is_closed:
                await bus.connected()
                if self._deadline and self._attempt:
                    if (left := self._deadline - monotonic()) <= 0:
                        raise too_late()
                    self._request.attempt["timeout_ms"] = max(1, int(left * 1000))
                best = self._seen.best
                self._attempt = attempt = Attempt(bus, self._request, self._retries, self._backlog, self._pass_on)
                try:
                    await attempt.run(max(REPLAY_WAIT, min(self._replay_wait, self._retries.left() / 4)))
                except Error as error:
                    self._note_failure(attempt, error, self._seen.best > best)
                    await asyncio.sleep(self._prepare_retry(error, bus.is_unsettled()))
        except Exception as error:  # noqa: BLE001 - the reader gets it
            self._backlog.close(error)
        finally:
            self._backlog.close(Error(503, "worker_unavailable", "the job's task was cancelled"))

    def _pass_on(self, frame: Frame, size: int) -> None:
        best = self._seen.best
        if not self._seen.add(frame):
            return
        if frame.type in ("start", "done"):
            self._served[self._request.model] = monotonic()
        if frame.type == "start":
            # Behind an alias there may be several models, and only this one can go on with the answer.
            self._request.model = frame.model or self._request.model
            self._request.attempt |= {"job_id": frame.id, "fingerprint": frame.fingerprint}
            self._served[self._request.model] = monotonic()
        if frame.type == "start" or self._seen.best > best:
            self._retries.reset()
        self._backlog.put(frame, size)

    def _note_failure(self, attempt: Attempt, error: Error, made_progress: bool) -> None:
        if attempt.control or not isinstance(error, NoResponders):
            self._is_fresh = False
        if error.kind == "lease_lapsed" and not attempt.has_stalled:
            self._request.lengthen_lease()
        if made_progress or attempt.has_stalled:
            self._strikes = 0
        elif attempt.seq and error.code != 429 and not attempt.is_unanswered:
            self._strikes += 1
        if attempt.seq:
            self._loss = error
            # A worker that is only slow must not be given up again and again.
            if attempt.is_unanswered:
                self._replay_wait = min(2 * self._replay_wait, MAX_REPLAY_WAIT)

    def _prepare_retry(self, error: Error, is_unsettled: bool) -> float:
        """Returns the pause before the next attempt, or raises the error that the reader gets."""
        seen, may_pass = self._seen, error.retryable
        if isinstance(error, NoResponders):
            served_at = self._served.get(self._request.model)
            was_served = served_at is not None and monotonic() - served_at < SERVED_FOR
            may_pass = was_served or is_unsettled or not self._is_fresh
            # The model exists, so what became of its worker says more.
            if seen.start:
                error = self._loss or lost("the worker is gone")
            else:
                error = no_responders(f"the model {self._request.model!r}")
        elif (error.kind, error.param) == ("unsupported", "resume") and self._loss and self._can_continue:
            self._can_continue, error, may_pass = False, self._loss, seen.has_tokens
        elif error.kind == "undecodable_token":
            # A second one is no accident, and sampling past each would hide a wrong tokenizer.
            may_pass, self._met_bad_token = may_pass and not self._met_bad_token, True
        asked = min(error.retry_after_ms or 0, 1 << 53) / 1000
        pause = self._retries.pause(asked)
        if not may_pass or pause is None or self._strikes >= MAX_STRIKES:
            raise error
        if asked and self._deadline and monotonic() + pause >= self._deadline:
            raise error
        if seen.start:
            if not self._can_continue and seen.has_tokens:
                if not self._is_folded:
                    raise error
                seen.begin()
                self._backlog.put(seen.start, 0)
            self._request.attempt.pop("resume", None)
            if resume := seen.next_attempt():
                self._request.attempt["resume"] = resume
        return pause

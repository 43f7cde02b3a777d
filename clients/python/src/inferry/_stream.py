"""What a reader iterates over."""

import weakref
from collections.abc import AsyncIterator, Awaitable

from ._frames import Frame
from ._recovery import Recovery


class Stream:
    """A job's frames, each once and in order. The first read sends the job, and a cancelled read loses nothing.

    Leaving the loop or dropping the stream cancels the job soon. `async with` waits until the cancel is sent.
    """

    def __init__(self, job: Recovery) -> None:
        self._job = job
        self._loop: weakref.ref[_Loop] | None = None

    def __aiter__(self) -> AsyncIterator[Frame]:
        # The loop is its iterator's only owner, so a `break` is noticed even if this object lives on.
        if (loop := self._loop() if self._loop else _Loop(self)) is None:
            raise RuntimeError("a stream ends with the first loop over it")
        self._loop = weakref.ref(loop)
        return loop

    async def __anext__(self) -> Frame:
        return await self._job.read()

    async def aclose(self) -> None:
        """Cancels the job, unless it has ended, and ends any read that is waiting."""
        await self._job.close()

    async def __aenter__(self) -> "Stream":  # noqa: PYI034 - `Self` needs Python 3.11
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        self._job.abandon()


class _Loop(AsyncIterator[Frame]):
    """No generator, since a cancelled read would end that."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __anext__(self) -> Awaitable[Frame]:
        # Not `async`, or a cancelled task's traceback would keep this object, and so the job, alive.
        return self._stream.__anext__()

    def __del__(self) -> None:
        self._stream._job.abandon()

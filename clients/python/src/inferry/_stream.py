"""What a reader iterates over."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator

from ._frames import Frame


class Stream:
    """A job's frames, each once and in order. The first read sends the job, and leaving the loop cancels it."""

    def __init__(self, frames: AsyncGenerator[Frame, None]) -> None:
        self._kept: AsyncGenerator[Frame, None] | None = frames
        self._frames = weakref.ref(frames)

    def __aiter__(self) -> AsyncIterator[Frame]:
        # The loop becomes the only owner, so a `break` closes the generator even if this object lives on.
        frames, self._kept = self._frames(), None
        if frames is None:
            raise RuntimeError("a stream ends with the first loop over it")
        return frames

    async def __anext__(self) -> Frame:
        if (frames := self._frames()) is None:
            raise StopAsyncIteration
        return await anext(frames)

    async def aclose(self) -> None:
        """Cancels the job, unless it has ended."""
        if frames := self._frames():
            await frames.aclose()

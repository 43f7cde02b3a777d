"""The frames between a job's task and its reader."""

import asyncio
from collections import deque

from ._frames import Frame

MAX_BYTES = 8 << 20


class Backlog:
    def __init__(self) -> None:
        self.is_closed = False
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._has_news = asyncio.Event()
        self._frames: deque[tuple[Frame, int]] = deque()
        self._bytes = 0
        self._error: Exception | None = None

    def put(self, frame: Frame, size: int) -> None:
        if self.is_closed:
            return
        self._frames.append((frame, size))
        self._bytes += size
        self._has_news.set()
        if frame.type == "done":
            self.close()
        elif self._bytes >= MAX_BYTES:
            self.has_room.clear()

    def close(self, error: Exception | None = None) -> None:
        """The first outcome counts, and comes after the frames that are waiting."""
        if not self.is_closed:
            self.is_closed, self._error = True, error
            self._has_news.set()
            self.has_room.set()

    async def get(self) -> Frame | None:
        while not self._frames:
            if self._error:
                raise self._error
            if self.is_closed:
                return None
            self._has_news.clear()
            await self._has_news.wait()
        frame, size = self._frames.popleft()
        self._bytes -= size
        # Only at half, so that each replay is worth its round trip.
        if self._bytes <= MAX_BYTES // 2:
            self.has_room.set()
        return frame

"""How long a job is sent again, and the pauses between."""

import random
from time import monotonic

FIRST_BACKOFF, MAX_BACKOFF = 0.02, 0.5
# Enough for several outages while a job waits in queues, yet a job that kills its workers ends.
MAX_REFILLS = 3


class Retries:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.reset()

    def reset(self) -> None:
        self._left, self._refill = self._limit, MAX_REFILLS * self._limit
        self._since, self._backoff = monotonic(), FIRST_BACKOFF

    def note_sign_of_life(self) -> None:
        """Time with a worker does not count, and makes up for the failures before it."""
        refill = min(self._limit - self._left, self._refill) if self._left < self._limit else 0
        self._left, self._refill, self._since = self._left + refill, self._refill - refill, monotonic()

    def excuse(self, wait: float) -> None:
        self._since = min(monotonic(), self._since + wait)

    def left(self) -> float:
        now = monotonic()
        self._left, self._since = max(0, self._left - (now - self._since)), now
        return self._left

    def pause(self, asked: float) -> float | None:
        """`None` if time is up. It is random, since the callers of a lost worker all start at once."""
        left, backoff = self.left(), self._backoff * random.uniform(0.5, 1)
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        return min(asked + backoff, left) if asked < left else None

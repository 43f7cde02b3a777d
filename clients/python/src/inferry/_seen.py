"""What the reader has been given, so that attempts join into one stream."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from ._frames import Frame, Prompt, Start


@dataclass
class _Choice:
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    is_begun: bool = False
    # The characters and ids of its prompt that the reader has, and that this attempt has sent.
    given: tuple[int, int] = (0, 0)
    sent: tuple[int, int] = (0, 0)

    def trim(self, piece: Prompt) -> bool:
        """A prompt that was cut short comes again, maybe in other pieces. Returns whether this one has news."""
        given, sent = self.given, self.sent
        self.sent = (sent[0] + len(piece.text), sent[1] + len(piece.token_ids))
        self.given = (max(given[0], self.sent[0]), max(given[1], self.sent[1]))
        self.is_begun |= not piece.more
        piece.text = piece.text[given[0] - sent[0] :]
        del piece.token_ids[: given[1] - sent[1]], piece.logprobs[: given[1] - sent[1]]
        return self.given != given or not piece.more


class Seen:
    def __init__(self, earlier: Any) -> None:
        self.start: Start | None = None
        self.best = 0  # The most that `_count` has been, since a job that begins anew makes no progress below it.
        self._count = 0
        self._seq = 0
        self._earlier = earlier
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    @property
    def has_tokens(self) -> bool:
        return any(choice.token_ids for choice in self._choices.values())

    def add(self, frame: Frame) -> bool:
        """Trims and numbers a frame. Returns whether it is new to the reader."""
        if frame.type == "start":
            if self.start:
                return False
            self.start = replace(frame)
            self.begin()
        elif frame.type == "prompt":
            if not self._choices[frame.index].trim(frame):
                return False
            # A short prompt is no progress: it comes even if the engine fails.
            self._count += frame.more
        elif frame.type == "delta":
            choice = self._choices[frame.index]
            choice.token_ids += frame.token_ids
            choice.is_begun, choice.finish_reason = True, frame.finish_reason
            self._count += len(frame.token_ids) + (frame.finish_reason is not None)
        elif frame.type == "embedding":
            choice = self._choices[frame.index]
            if choice.is_begun:
                return False
            choice.is_begun, choice.finish_reason = True, "stop"
            self._count += 1
        self.best = max(self.best, self._count)
        frame.seq, self._seq = self._seq, self._seq + 1
        return True

    def begin(self) -> None:
        """Keeps only the caller's own `resume`, which a worker has found valid by now."""
        self._count = 0
        self._choices.clear()
        for it in self._earlier or ():
            self._choices[it["index"]] = _Choice(list(it.get("token_ids") or ()), it.get("finish_reason"), True)

    def next_attempt(self) -> list[dict[str, Any]]:
        """The next attempt's `resume`."""
        resume = []
        for index, choice in sorted(self._choices.items()):
            choice.sent = (0, 0)
            if choice.is_begun:
                finish = {"finish_reason": choice.finish_reason} if choice.finish_reason else {}
                resume.append({"index": index, "token_ids": choice.token_ids, **finish})
        return resume

"""Why a job has no whole answer."""

from dataclasses import dataclass


@dataclass(eq=False)
class Error(Exception):
    """A worker's `error` frame, or the client's own. After attempts to recover, it is the last one's cause."""

    code: int
    kind: str
    message: str = ""
    param: str | None = None
    retryable: bool = False
    retry_after_ms: int | None = None

    def __post_init__(self) -> None:
        # Pickle builds an exception from these.
        self.args = (self.code, self.kind, self.message)

    def __str__(self) -> str:
        return f"{self.message} ({self.code} {self.kind})"


class Lost(Error):
    """The worker can't be heard, which a replay may mend."""


class NoResponders(Error):
    """Nobody is subscribed."""


def lost(message: str) -> Lost:
    return Lost(503, "worker_unavailable", message, retryable=True)


def no_responders(what: str) -> NoResponders:
    return NoResponders(404, "model_not_found", f"no worker serves {what[:200]}", "model")


def bad_reply(message: str) -> Error:
    return Error(502, "bad_reply", f"the worker's reply makes no sense: {message}")


def too_late() -> Error:
    return Error(504, "timeout", "the job did not finish in time", "timeout_ms")

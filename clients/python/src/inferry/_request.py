"""A job's subject, headers and body."""

import json
import re
from typing import Any

from ._error import Error

LEASE_MS = 5000
MAX_LEASE_MS = 20_000
MAX_JOB_BYTES = 32 << 20
MAX_TRACE_BYTES = 512
PER_ATTEMPT = ("lease_ms", "timeout_ms", "job_id", "fingerprint", "resume")


class Request:
    """The bulk of the body is written once, so the caller may change its arguments while the job runs."""

    def __init__(self, prefix: str, tenant: str | None, kind: str, model: str, job: dict[str, Any]) -> None:
        self.model = model
        self._stem = f"{prefix}.v1.{kind}."
        self.headers = {"Inferry-Tenant": tenant} if tenant else {}
        for name in ("traceparent", "tracestate"):
            if value := _fit(job.pop(name, None) or ""):
                self.headers[name] = value
        own = {name: value for name in PER_ATTEMPT if (value := job.pop(name, None)) is not None}
        self._has_own_lease = "lease_ms" in own
        self.attempt: dict[str, Any] = json.loads(_encode({"lease_ms": LEASE_MS, **own}))
        self._fixed = _encode({**job, "stream": True})
        if (size := len(self._fixed)) > MAX_JOB_BYTES:
            raise Error(413, "too_large", f"the job has {size} bytes, and may have {MAX_JOB_BYTES} at most")

    @property
    def subject(self) -> str:
        return self._stem + _escape(self.model)

    def body(self) -> bytes:
        return _encode(self.attempt)[:-1] + b"," + self._fixed[1:]

    def seconds(self, name: str) -> float | None:
        """A field in milliseconds. A bad value is left for the worker to refuse."""
        value = self.attempt.get(name)
        return value / 1000 if type(value) is int and 0 < value < 1 << 32 else None

    def lengthen_lease(self) -> None:
        """A lease that lapsed while its caller lived was too short for that caller's event loop."""
        if not self._has_own_lease:
            self.attempt["lease_ms"] = min(2 * self.attempt["lease_ms"], MAX_LEASE_MS)


def _encode(members: dict[str, Any]) -> bytes:
    try:
        return json.dumps(members, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(400, "invalid_job", f"the job can't be written as JSON: {error}") from None


def _escape(model: str) -> str:
    name, escaped = model.encode(errors="surrogatepass"), ""
    for at, byte in enumerate(name):
        if byte == ord("."):
            is_plain = 0 < at < len(name) - 1 and not escaped.endswith(".")
        else:
            is_plain = 0x20 < byte < 0x7F and byte not in b"*>%"
        escaped += chr(byte) if is_plain else f"%{byte:02X}"
    return escaped


def _fit(value: str) -> str:
    """A bad trace must not cost the job, and an overlong header would cost the connection."""
    if not re.fullmatch("[ -~]*", value):
        return ""
    return value if len(value) <= MAX_TRACE_BYTES else value[: MAX_TRACE_BYTES + 1].rpartition(",")[0]

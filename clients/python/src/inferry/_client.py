"""The public calls."""

import re
from typing import Any

from nats.aio.client import Client as Connection

from ._answer import Answer, fold
from ._recovery import Recovery
from ._request import Request
from ._stream import Stream

MAX_TENANT_BYTES = 128


class Client:
    """Sends jobs over the caller's connection, and sends them again for up to `retry_for` seconds without progress.

    A call's keywords are the job's fields, and the headers `traceparent` and `tracestate`. A failure raises `Error`.
    """

    def __init__(
        self, connection: Connection, *, prefix: str = "llm", tenant: str | None = None, retry_for: float = 30.0
    ) -> None:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", prefix, re.ASCII):
            raise ValueError(f"{prefix!r} is no subject prefix: use letters, digits, - and _, in words joined by dots")
        if tenant is not None and not _is_tenant(tenant):
            raise ValueError(
                f"a tenant's name has 1 to {MAX_TENANT_BYTES} bytes, no control characters, and no space at either end"
            )
        if not retry_for >= 0:
            raise ValueError("retry_for must be 0 or more")
        self._connection, self._prefix, self._tenant, self._retry_for = connection, prefix, tenant, retry_for
        self._served: dict[str, float] = {}

    async def chat(self, model: str, **job: Any) -> Answer:
        """The whole answer to `messages`."""
        return await self._whole("chat", model, job)

    async def complete(self, model: str, **job: Any) -> Answer:
        """The whole completion of `prompt`."""
        return await self._whole("completion", model, job)

    async def embed(self, model: str, **job: Any) -> Answer:
        """All vectors of `input`."""
        return await self._whole("embedding", model, job)

    def stream_chat(self, model: str, **job: Any) -> Stream:
        """The answer to `messages`, as it comes."""
        return self._stream("chat", model, job)

    def stream_complete(self, model: str, **job: Any) -> Stream:
        """The completion of `prompt`, as it comes."""
        return self._stream("completion", model, job)

    def stream_embed(self, model: str, **job: Any) -> Stream:
        """The vectors of `input`, in any order."""
        return self._stream("embedding", model, job)

    async def _whole(self, kind: str, model: str, job: dict[str, Any]) -> Answer:
        async with self._stream(kind, model, job, is_folded=True) as frames:
            return await fold(frames)

    def _stream(self, kind: str, model: str, job: dict[str, Any], is_folded: bool = False) -> Stream:
        request = Request(self._prefix, self._tenant, kind, model, job)
        return Stream(Recovery(self._connection, request, self._retry_for, self._served, is_folded))


def _is_tenant(name: str) -> bool:
    fits = 0 < len(name.encode()) <= MAX_TENANT_BYTES
    return fits and name == name.strip() and not re.search("[\x00-\x1f\x7f-\x9f]", name)

"""Reads a message as a frame, and checks it against the dataclass's types."""

import json
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ._error import Error, bad_reply
from ._frames import Delta, Done, Embedding, Frame, Ping, Prompt, Start

TYPES = {
    "start": Start,
    "prompt": Prompt,
    "delta": Delta,
    "embedding": Embedding,
    "ping": Ping,
    "done": Done,
    "error": Error,
}


def decode(data: bytes) -> tuple[int, Frame | Ping | Error | None] | None:
    """A message's `seq` and frame, which is `None` if its type is unknown. A JetStream receipt has neither."""
    try:
        members = _checker(dict)(json.loads(data))
        if "type" not in members:
            return None
        shape = TYPES.get(_checker(str)(members["type"]))
        return _checker(int)(members.get("seq")), _checker(shape)(members) if shape else None
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_reply(str(error)) from None


@cache
def _checker(shape: Any) -> Callable[[Any], Any]:
    """A function that turns JSON into a `shape`, or raises `TypeError`."""
    origin = get_origin(shape)
    if origin is Literal:
        return _checker(str)
    inner = [_checker(argument) for argument in get_args(shape)]
    members = {name: _checker(it) for name, it in get_type_hints(shape).items()} if is_dataclass(shape) else {}

    def scalar(value: Any) -> Any:
        # No whole number on the wire is negative, and a bool is not one.
        if type(value) is shape and (shape is not int or value >= 0) or shape is float and type(value) is int:
            return value
        raise TypeError(f"expected {shape.__name__}, got {value!r:.40}")

    def sequence(value: Any) -> Any:
        return list(map(inner[0], _checker(list)(value)))

    def union(value: Any) -> Any:
        for check in inner:
            try:
                return check(value)
            except TypeError:
                continue
        raise TypeError(f"expected {shape}, got {value!r:.40}")

    def record(value: Any) -> Any:
        return shape(**{name: members[name](it) for name, it in _checker(dict)(value).items() if name in members})

    return record if members else sequence if origin is list else union if origin is UnionType else scalar

"""A client for LLM engines on a NATS bus, whose answers outlive their workers."""

from ._answer import Answer, Choice
from ._client import Client
from ._error import Error
from ._frames import Delta, Done, Embedding, Frame, Function, Logprob, Prompt, Start, ToolCall, TopLogprob, Usage
from ._stream import Stream

__all__ = [
    "Answer",
    "Choice",
    "Client",
    "Delta",
    "Done",
    "Embedding",
    "Error",
    "Frame",
    "Function",
    "Logprob",
    "Prompt",
    "Start",
    "Stream",
    "ToolCall",
    "TopLogprob",
    "Usage",
]

"""The frames of a reply, with the wire's names."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(kw_only=True, slots=True)
class TopLogprob:
    """A token that the model could have chosen."""

    id: int
    token: str = ""
    bytes: list[int] = field(default_factory=list)
    logprob: float


@dataclass(kw_only=True, slots=True)
class Logprob:
    """A token with its log probability, which a prompt's first token lacks."""

    id: int
    token: str = ""
    bytes: list[int] = field(default_factory=list)
    logprob: float | None = None
    top_logprobs: list[TopLogprob] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Function:
    """What a tool call calls. The pieces of `arguments` join to JSON."""

    name: str | None = None
    arguments: str = ""


@dataclass(kw_only=True, slots=True)
class ToolCall:
    """A tool call, or a piece of one. The first piece has the `id` and the name."""

    index: int
    id: str | None = None
    function: Function = field(default_factory=Function)


@dataclass(kw_only=True, slots=True)
class Usage:
    """A job's token counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(kw_only=True, slots=True)
class Start:
    """First, once the job is valid and has a slot."""

    type: Literal["start"] = "start"
    seq: int = 0
    id: str = ""
    model: str = ""
    fingerprint: str = ""
    worker: str = ""
    control: str = field(default="", repr=False)  # A secret, so kept out of logs.
    warnings: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Prompt:
    """A choice's prompt, or with `more` a piece of it that is not the last."""

    type: Literal["prompt"] = "prompt"
    seq: int = 0
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    more: bool = False


@dataclass(kw_only=True, slots=True)
class Output:
    """What a delta has in common with a whole choice."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    matched_stop: str | int | None = None
    hidden_states: list[list[float]] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Delta(Output):
    """The next tokens of a choice."""

    type: Literal["delta"] = "delta"
    seq: int = 0


@dataclass(kw_only=True, slots=True)
class Embedding:
    """One input's vector, in the job's `encoding_format`."""

    type: Literal["embedding"] = "embedding"
    seq: int = 0
    index: int
    embedding: list[float] | str


@dataclass(kw_only=True, slots=True)
class Done:
    """Last, when every choice has finished."""

    type: Literal["done"] = "done"
    seq: int = 0
    usage: Usage


@dataclass(kw_only=True, slots=True)
class Ping:
    """A sign of life, which no reader gets."""

    control: str = ""


Frame = Start | Prompt | Delta | Embedding | Done

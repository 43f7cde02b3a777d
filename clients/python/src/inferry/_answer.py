"""Sums a stream of frames into a whole answer."""

from collections.abc import AsyncIterable
from dataclasses import dataclass

from ._frames import Delta, Embedding, Frame, Output, Prompt, Start, Usage


@dataclass(kw_only=True, slots=True)
class Choice(Output):
    """The sum of one choice's frames."""

    prompt: Prompt | None = None


@dataclass(kw_only=True, slots=True)
class Answer:
    """A whole answer. `choices` and `embeddings` are in the order of their `index`."""

    id: str
    model: str
    fingerprint: str
    warnings: list[str]
    usage: Usage
    choices: list[Choice]
    embeddings: list[Embedding]


async def fold(frames: AsyncIterable[Frame]) -> Answer:
    start, usage = Start(), Usage()
    pieces: dict[int, list[Prompt | Delta]] = {}
    embeddings: list[Embedding] = []
    async for frame in frames:
        if frame.type == "start":
            # It comes again if the answer had to begin anew.
            start, pieces, embeddings = frame, {}, []
        elif frame.type == "embedding":
            embeddings.append(frame)
        elif frame.type == "done":
            usage = frame.usage
        else:
            pieces.setdefault(frame.index, []).append(frame)
    return Answer(
        id=start.id,
        model=start.model,
        fingerprint=start.fingerprint,
        warnings=start.warnings,
        usage=usage,
        choices=[_choice(index, pieces[index]) for index in sorted(pieces)],
        embeddings=sorted(embeddings, key=lambda it: it.index),
    )


def _choice(index: int, pieces: list[Prompt | Delta]) -> Choice:
    deltas = [it for it in pieces if it.type == "delta"]
    choice = Choice(
        index=index, text="".join(it.text for it in deltas), reasoning="".join(it.reasoning for it in deltas)
    )
    for delta in deltas:
        choice.token_ids += delta.token_ids
        choice.logprobs += delta.logprobs
        choice.hidden_states += delta.hidden_states
        if delta.finish_reason is not None:
            choice.finish_reason = delta.finish_reason
        if delta.matched_stop is not None:
            choice.matched_stop = delta.matched_stop
        for piece in delta.tool_calls:
            if call := next((it for it in choice.tool_calls if it.index == piece.index), None):
                call.function.arguments += piece.function.arguments
            else:
                choice.tool_calls.append(piece)
    if prompts := [it for it in pieces if it.type == "prompt"]:
        choice.prompt = Prompt(
            index=index,
            text="".join(it.text for it in prompts),
            token_ids=[token for it in prompts for token in it.token_ids],
            logprobs=[logprob for it in prompts for logprob in it.logprobs],
            more=prompts[-1].more,
        )
    return choice

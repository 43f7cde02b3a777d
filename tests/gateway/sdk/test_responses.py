"""The official openai package against /v1/responses. sdks.rs runs this, and scripts the engine."""

import json
import os
import unittest

import openai
import pydantic
from openai.types.responses import Response, ResponseStreamEvent

MODEL = "acme/Toy-2.5"
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}, "strict": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

client = openai.OpenAI(base_url=os.environ["GATEWAY"] + "/v1", api_key="key", max_retries=0)


def whole(**request):
    body = client.responses.with_raw_response.create(model=MODEL, **request).text
    return Response.model_validate_json(body, strict=True)


def events(**request):
    """Each event as it is on the wire, checked against the SDK's types and for its number."""
    with client.responses.with_streaming_response.create(model=MODEL, stream=True, **request) as response:
        data = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        for number, text in enumerate(data):
            event = EVENT.validate_json(text, strict=True)
            assert event.sequence_number == number, event
            yield event


def checked(stream):
    """The last event's response, which must be what the events before it have built."""
    created, in_progress, *middle, last = stream
    assert (created.type, in_progress.type) == ("response.created", "response.in_progress")
    response = last.response
    assert (created.response.id, created.response.output) == (response.id, [])
    assert last.type == f"response.{response.status}"
    positions = [event.output_index for event in middle]
    assert positions == sorted(positions) and set(positions) == set(range(len(response.output)))
    for position, item in enumerate(response.output):
        added, *own, done = [event for event in middle if event.output_index == position]
        assert (added.type, added.item.id, added.item.status) == ("response.output_item.added", item.id, "in_progress")
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in own} == {item.id}
        if item.type in ("message", "reasoning"):
            opened, *own, closed = own
            assert (opened.type, opened.part.text) == ("response.content_part.added", "")
            assert (closed.type, closed.part.text) == ("response.content_part.done", item.content[0].text)
        *deltas, summed = own
        field = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        text = getattr(item, field) if field else item.content[0].text
        assert "".join(event.delta for event in deltas) == getattr(summed, field or "text") == text
    return response


def streamed(**request):
    return checked(list(events(**request)))


def accumulated(**request):
    with client.responses.stream(model=MODEL, **request) as stream:
        return stream.get_final_response()


class Tests(unittest.TestCase):
    def test_a_tool_call_round_trip(self):
        namespace = {"type": "namespace", "name": "sea", "description": "The sea.", "tools": [TIDE]}
        for create in whole, streamed, accumulated:
            for tool, name in (TIDE, None), (namespace, "sea"):
                items = [{"role": "user", "content": "High tide in Brest?"}]
                response = create(input=items, tools=[tool])
                reasoning, _, call = response.output
                self.assertEqual((reasoning.content[0].text, response.output_text), ("Tables.", "Let me see."))
                self.assertEqual((call.namespace, call.name, call.arguments), (name, "tide", '{"port": "Brest"}'))
                self.assertGreater(response.usage.output_tokens_details.reasoning_tokens, len("Tables."))
                result = {"type": "function_call_output", "call_id": call.call_id, "output": "06:12"}
                response = create(input=[*items, *response.output, result], tools=[tool])
                self.assertEqual((response.status, response.output_text), ("completed", "At 06:12."))

    def test_a_custom_tool_takes_plain_text(self):
        tools = [{"type": "custom", "name": "sql"}, TIDE]
        for create in whole, streamed, accumulated:
            custom, function = create(input="Hi", tools=tools).output
            self.assertEqual((custom.type, custom.name, custom.input), ("custom_tool_call", "sql", 'SELECT "é"'))
            self.assertEqual((function.type, function.name), ("function_call", "tide"))

    def test_what_is_not_used_is_named_in_warnings(self):
        cases = {
            "tools": [{"type": "web_search"}],
            "store": True,
            "truncation": "auto",
            "reasoning": {"summary": "detailed"},
        }
        for create in whole, streamed:
            for name, value in cases.items():
                response = create(input="Hi", **{name: value})
                [warning] = response.warnings
                self.assertIn(f"`{name}`", warning)
                self.assertEqual((response.output_text, response.tools), ("Hello. Bye.", []))

    def test_a_response_repeats_its_request_and_counts_its_tokens(self):
        request = {
            "instructions": "Sail.",
            "max_output_tokens": 99,
            "metadata": {"a": "b"},
            "parallel_tool_calls": False,
            "prompt_cache_key": "k",
            "temperature": 0.5,
            "tool_choice": "none",
            "user": "u",
        }
        for create in whole, streamed:
            response = create(input="Hi", store=False, include=["reasoning.encrypted_content"], **request)
            self.assertEqual({name: getattr(response, name) for name in request}, request)
            self.assertTrue(response.id.startswith("resp_") and not hasattr(response, "warnings"))
            usage = response.usage
            self.assertEqual((usage.input_tokens, usage.output_tokens, usage.total_tokens), (37, 12, 49))

    def test_the_token_limit_leaves_it_incomplete(self):
        for create in whole, streamed:
            for tools, limit, statuses in ([], 3, []), ([TIDE], 85, ["completed", "completed"]):
                response = create(input="Hi", tools=tools, max_output_tokens=limit)
                self.assertEqual((response.status, response.incomplete_details.reason), ("incomplete", "max_output_tokens"))
                self.assertEqual([item.status for item in response.output], [*statuses, "incomplete"])

    def test_logprobs(self):
        request = {"input": "Hi", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
        stream = list(events(**request))
        pieces = [event.logprobs for event in stream if event.type == "response.output_text.delta"]
        parts = [response.output[0].content[0] for response in (whole(**request), checked(stream))]
        for entries in [entry for piece in pieces for entry in piece], *(part.logprobs for part in parts):
            self.assertEqual("".join(entry.token for entry in entries), "Hello. Bye.")
            self.assertEqual([top.logprob for top in entries[0].top_logprobs], [-0.5, -2])

    def test_structured_output_is_parsed(self):
        class Place(pydantic.BaseModel):
            port: str

        response = client.responses.parse(model=MODEL, input="As JSON", text_format=Place)
        self.assertEqual(response.output_parsed, Place(port="Brest"))
        format = {"type": "json_schema", "name": "place", "schema": Place.model_json_schema()}
        self.assertEqual(json.loads(streamed(input="As JSON", text={"format": format}).output_text), {"port": "Brest"})

    def test_a_stream_that_outlives_its_worker_keeps_its_ids_and_numbers(self):
        stream, text = [], ""
        for event in events(input="Die"):
            stream.append(event)
            text += getattr(event, "delta", "")
            if "two" in text:
                print("mid-answer", flush=True)
        response = checked(stream)
        self.assertEqual((len(response.output), response.output_text), (1, "One two é three"))
        self.assertEqual((response.usage.output_tokens, response.continuations), (17, 1))

    def test_a_failure_after_the_first_byte_is_raised(self):
        *_, error, failed = events(input="Garble")
        self.assertEqual((error.type, failed.response.status), ("error", "failed"))
        with self.assertRaisesRegex(openai.APIError, "999999"):
            accumulated(input="Garble")

    def test_refusals_are_the_right_exceptions(self):
        with self.assertRaises(openai.BadRequestError) as raised:
            streamed(input="x" * 3000)
        self.assertEqual((raised.exception.param, raised.exception.code), ("input", "context_length_exceeded"))
        with self.assertRaisesRegex(openai.BadRequestError, "send the whole conversation"):
            whole(input="Hi", previous_response_id="resp_1")


unittest.main()

"""The official anthropic package against the gateway. sdks.rs runs this, and scripts the engine."""

import os
import unittest

import anthropic

MODEL = "acme/Toy-2.5"
TOOLS = [{"name": "tide", "input_schema": {"type": "object"}}]

# The SDK checks each body and event against its own types.
client = anthropic.Anthropic(
    base_url=os.environ["GATEWAY"], api_key="key", max_retries=0, _strict_response_validation=True
)


def asking(text, **fields):
    return {"model": MODEL, "max_tokens": 200, "messages": [{"role": "user", "content": text}]} | fields


def accumulated(**request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


class Tests(unittest.TestCase):
    def test_a_tool_call_round_trip(self):
        for create in client.messages.create, accumulated:
            request = asking("High tide in Brest?", tools=TOOLS, thinking={"type": "adaptive"})
            message = create(**request)
            thinking, text, call = message.content
            self.assertEqual(
                (message.stop_reason, thinking.thinking, text.text, call.name, call.input),
                ("tool_use", "Tables.", "Let me see.", "tide", {"port": "Brest"}),
            )
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "06:12"}
            request["messages"] += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": [result]},
            ]
            message = create(**request)
            self.assertEqual((message.stop_reason, message.content[0].text), ("end_turn", "At 06:12."))

    def test_stop_reasons_and_counts(self):
        request = asking("Hi", system="Be brief.")
        count = client.messages.count_tokens(model=MODEL, system="Be brief.", messages=request["messages"])
        for create in client.messages.create, accumulated:
            message = create(**request, stop_sequences=["Adieu", "Bye"])
            self.assertEqual(
                (message.content[0].text, message.stop_reason, message.stop_sequence),
                ("Hello. ", "stop_sequence", "Bye"),
            )
            usage = message.usage
            self.assertEqual((usage.input_tokens, usage.output_tokens), (count.input_tokens, 10))
            self.assertEqual(create(**request | {"max_tokens": 2}).stop_reason, "max_tokens")

    def test_no_tokens_warm_the_cache(self):
        for create in client.messages.create, accumulated:
            message = create(**asking("Hi", max_tokens=0))
            usage = message.usage
            self.assertEqual((message.content, message.stop_reason), ([], "max_tokens"))
            self.assertEqual((usage.input_tokens, usage.output_tokens), (22, 0))

    def test_documents_and_search_results_are_read_and_counted(self):
        text = {"type": "text", "text": "Spring tide."}
        source = {"type": "text", "media_type": "text/plain", "data": "Neap tide."}
        for block in [
            {"type": "document", "source": source, "title": "Tides", "context": "An almanac"},
            {"type": "document", "source": {"type": "content", "content": [text]}},
            {"type": "search_result", "source": "almanac", "title": "Tides", "content": [text]},
        ]:
            request = asking([block | {"citations": {"enabled": True}}])
            message = client.messages.create(**request)
            count = client.messages.count_tokens(model=MODEL, messages=request["messages"])
            self.assertEqual(message.usage.input_tokens, count.input_tokens)
            self.assertIn("citations", message.warnings[0])

    def test_what_coding_agents_send_is_accepted(self):
        system = [{"type": "text", "text": "Code.", "cache_control": {"type": "ephemeral"}}]
        request = asking("Hi", system=system, metadata={"user_id": "u"})
        message = client.beta.messages.create(**request, betas=["interleaved-thinking-2025-05-14"])
        self.assertEqual(message.content[0].text, "Hello. Bye.")
        self.assertTrue(message.id.startswith("msg_") and message._request_id.startswith("req_"))

    def test_models(self):
        self.assertEqual([model.id for model in client.models.list()], [MODEL])
        self.assertEqual(client.models.retrieve(MODEL).max_input_tokens, 512)

    def test_a_worker_killed_mid_answer_goes_unnoticed(self):
        with client.messages.stream(**asking("Die")) as stream:
            for event in stream:
                if event.type == "text" and "two" in event.snapshot:
                    print("mid-answer", flush=True)
            message = stream.get_final_message()
        self.assertEqual([block.text for block in message.content], ["One two é three"])
        self.assertEqual((message.stop_reason, message.usage.output_tokens), ("end_turn", 17))

    def test_a_failure_after_the_first_byte_is_raised(self):
        stream = client.messages.create(**asking("Garble"), stream=True)
        with self.assertRaisesRegex(anthropic.APIStatusError, "999999"):
            list(stream)

    def test_refusals_are_the_right_exceptions(self):
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long: 620 tokens > 512 maximum"):
            accumulated(**asking("x" * 600))
        with self.assertRaises(anthropic.NotFoundError):
            client.messages.create(**asking("Hi", model="nobody"))
        with self.assertRaises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(**asking("Hi"))


unittest.main()

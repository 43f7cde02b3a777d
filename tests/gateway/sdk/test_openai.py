"""The official openai package against the gateway. sdks.rs runs this, and scripts the engine."""

import os
import unittest

import openai

MODEL = "acme/Toy-2.5"
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]

client = openai.OpenAI(base_url=os.environ["GATEWAY"] + "/v1", api_key="key", max_retries=0)
# The SDK checks each whole body against its own types.
strict = openai.OpenAI(base_url=client.base_url, api_key="key", _strict_response_validation=True)


def user(text):
    return [{"role": "user", "content": text}]


def accumulated(**request):
    with strict.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


class Tests(unittest.TestCase):
    def test_a_tool_call_round_trip(self):
        for create in strict.chat.completions.create, accumulated:
            messages = user("High tide in Brest?")
            [choice] = create(model=MODEL, messages=messages, tools=TOOLS).choices
            message = choice.message
            [call] = message.tool_calls
            self.assertEqual(
                (choice.finish_reason, message.role, message.content, message.reasoning_content),
                ("tool_calls", "assistant", "Let me see.", "Tables."),
            )
            self.assertEqual(
                (call.type, call.function.name, call.function.arguments),
                ("function", "tide", '{"port": "Brest"}'),
            )
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "06:12"}]
            [choice] = create(model=MODEL, messages=messages, tools=TOOLS).choices
            self.assertEqual((choice.finish_reason, choice.message.content), ("stop", "At 06:12."))

    def test_a_legacy_function_call_round_trip(self):
        for create in strict.chat.completions.create, accumulated:
            messages = user("High tide in Brest?")
            request = {"model": MODEL, "messages": messages, "functions": [TOOLS[0]["function"]]}
            [choice] = create(**request, function_call="auto").choices
            call = choice.message.function_call
            self.assertEqual(
                (choice.finish_reason, call.name, call.arguments, choice.message.tool_calls),
                ("function_call", "tide", '{"port": "Brest"}', None),
            )
            messages += [choice.message, {"role": "function", "name": "tide", "content": "06:12"}]
            [choice] = create(**request, function_call="none").choices
            self.assertEqual((choice.finish_reason, choice.message.content), ("stop", "At 06:12."))

    def test_a_custom_tool_takes_plain_text(self):
        tools = [{"type": "custom", "custom": {"name": "sql", "format": {"type": "text"}}}, *TOOLS]
        request = {"model": MODEL, "messages": user("Hi"), "tools": tools}
        custom, function = strict.chat.completions.create(**request).choices[0].message.tool_calls
        self.assertEqual(
            (custom.type, custom.custom.name, custom.custom.input, function.function.name),
            ("custom", "sql", 'SELECT "é"', "tide"),
        )
        chunks = client.chat.completions.create(**request, stream=True)
        first, *rest = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or []]
        self.assertEqual((first.index, first.type, first.custom), (0, "custom", custom.custom.to_dict()))
        self.assertEqual("".join(piece.function.arguments for piece in rest), '{"port": "Brest"}')

        call = {"id": "1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
        result = {"role": "tool", "tool_call_id": "1", "content": "1 row"}
        messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, result]
        answer = strict.chat.completions.create(model=MODEL, messages=messages)
        self.assertEqual(answer.choices[0].message.content, "One.")

    def test_every_field_that_needs_only_text_is_served(self):
        cases = {
            "top_p": 0,
            "verbosity": "low",
            "function_call": "auto",
            "response_format": {"type": "json_schema", "json_schema": {"name": "any"}},
            "metadata": {"a": "b"},
            "modalities": ["text"],
            "prediction": {"type": "content", "content": "Hello"},
            "prompt_cache_key": "k",
            "prompt_cache_options": {"mode": "explicit"},
            "prompt_cache_retention": "24h",
            "safety_identifier": "s",
            "service_tier": "priority",
            "store": True,
            "stream_options": {"include_obfuscation": True},
            "user": "u",
        }
        for name, value in cases.items():
            with self.subTest(name):
                answer = strict.chat.completions.create(model=MODEL, messages=user("Hi"), **{name: value})
                self.assertEqual(answer.choices[0].message.content, "Hello. Bye.")
                self.assertEqual(hasattr(answer, "warnings"), name == "verbosity")

    def test_choices_logprobs_usage_and_warnings(self):
        for create in strict.chat.completions.create, accumulated:
            answer = create(
                model=MODEL, messages=user("Hi"), n=3, logprobs=True, top_logprobs=2, extra_body={"hue": 1}
            )
            self.assertEqual([choice.index for choice in answer.choices], [0, 1, 2])
            for choice in answer.choices:
                tokens = "".join(entry.token for entry in choice.logprobs.content)
                self.assertEqual((choice.message.content, tokens), ("Hello. Bye.", "Hello. Bye."))
            self.assertEqual(answer.usage.completion_tokens, 36)
            self.assertIn("hue", answer.warnings[0])
            self.assertTrue(answer.system_fingerprint.startswith("fp_"))

    def test_completions(self):
        request = {"model": MODEL, "prompt": ["A", "B"], "echo": True, "stop": " Bye"}
        answer = strict.completions.create(**request)
        texts = ["", ""]
        for chunk in client.completions.create(**request, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        self.assertEqual([choice.text for choice in answer.choices], ["AHello.", "BHello."])
        self.assertEqual(texts, ["AHello.", "BHello."])
        self.assertTrue(answer._request_id.startswith("req_"))

    def test_models(self):
        self.assertEqual([model.id for model in strict.models.list()], [MODEL])
        self.assertEqual(strict.models.retrieve(MODEL).id, MODEL)

    def test_a_worker_killed_mid_answer_goes_unnoticed(self):
        request = {"model": MODEL, "messages": user("Die"), "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**request) as stream:
            for event in stream:
                if event.type == "content.delta" and "two" in event.snapshot:
                    print("mid-answer", flush=True)
            answer = stream.get_final_completion()
        message = answer.choices[0].message
        self.assertEqual((message.role, message.content), ("assistant", "One two é three"))
        self.assertEqual(answer.usage.completion_tokens, 17)

    def test_a_failure_after_the_first_byte_is_raised(self):
        chat = client.chat.completions.create(model=MODEL, messages=user("Garble"), stream=True)
        completion = client.completions.create(model=MODEL, prompt="Garble", stream=True)
        for stream in chat, completion:
            with self.assertRaisesRegex(openai.APIError, "999999"):
                list(stream)

    def test_refusals_are_the_right_exceptions(self):
        with self.assertRaises(openai.BadRequestError) as raised:
            client.chat.completions.create(model=MODEL, messages=user("x" * 600), stream=True)
        error = raised.exception
        self.assertEqual((error.param, error.code), ("messages", "context_length_exceeded"))
        self.assertIn("maximum context length is 512 tokens", error.message)
        with self.assertRaises(openai.NotFoundError):
            client.completions.create(model="nobody", prompt="Hi")
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


unittest.main()

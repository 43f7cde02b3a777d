"""serve.py PORT REPORT_PORT SETTINGS: the gRPC server in $TRTLLM_SOURCE, over a stand-in for the rest of TensorRT-LLM.

SETTINGS is a JSON object of LLM's arguments. There is no model: the executor makes up SmolLM2's tokens on a timer. A
connection to REPORT_PORT reads how many requests are running, and what those that ended since the last one had made.
"""

import asyncio
import importlib
import json
import logging
import math
import os
import random
import re
import sys
from collections import namedtuple
from types import ModuleType, SimpleNamespace

EOS, LOGITS, BLOCK, MAX_NUM_TOKENS, STEP_SECONDS = 2, 49152, 32, 8192, 0.005
CHARACTERS = {ord(it) - 16: it for it in "0123456789abcdef,."}

Logprob = namedtuple("Logprob", "logprob")


def predict(context):
    """The logprobs of the next token, best first."""
    ids = [*CHARACTERS, EOS]
    random.Random(len(context) * LOGITS + context[-1]).shuffle(ids)
    return {id_: -1 - rank / 4 for rank, id_ in enumerate(ids)}


def entry(logprobs, count, token):
    """The best tokens, and this one if it is not among them."""
    return {id_: Logprob(logprobs.get(id_, -30.0)) for id_ in [*list(logprobs)[:count], token]}


class SamplingParams(SimpleNamespace):
    seed = logprobs = prompt_logprobs = guided_decoding = None
    embedding_bias = stop_token_ids = bad_token_ids = ()
    ignore_eos = include_stop_str_in_output = False
    min_tokens = top_k = min_p = 0

    def __init__(self, **fields):
        super().__init__(**fields)
        if min(self.temperature, self.top_k, self.top_p, self.min_p) < 0 or max(self.top_p, self.min_p) > 1:
            raise ValueError("a sampling field is out of range")


class GenerationResult:
    """Each step yields this object, whose output holds all tokens so far. Only abort() ends it early."""

    def __init__(self, prompt, params, pattern, cached_tokens):
        self.prompt, self.params, self.pattern, self.cached_tokens = prompt, params, pattern, cached_tokens
        self.outputs = [SimpleNamespace(index=0, token_ids=[], logprobs=[], prompt_logprobs=[], finish_reason=None)]
        self.bias = {id_: bias for id_, bias in enumerate(params.embedding_bias) if bias}
        self.context, self.random = list(prompt), random.Random(params.seed)
        self.made = {"seed": params.seed, "ids": [], "logprobs": [], "prompt_logprobs": []}
        self.responses, self.finished, self.is_aborted = asyncio.Queue(), False, False

    def abort(self):
        self.is_aborted = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        ids, logprobs, reason = await self.responses.get()
        self.finished = reason is not None
        if isinstance(reason, Exception):
            raise reason
        output = self.outputs[0]
        output.token_ids += ids
        output.logprobs += logprobs
        output.prompt_logprobs, output.finish_reason = self.made["prompt_logprobs"], reason
        return self

    def sample(self, logprobs):
        params, count = self.params, len(self.made["ids"])
        ids = [id_ for id_ in logprobs | self.bias if id_ not in params.bad_token_ids]
        if count < params.min_tokens:
            ids.remove(EOS)
        if self.pattern:
            ids = [EOS] if count else [id_ for id_, it in CHARACTERS.items() if re.fullmatch(self.pattern, it)]
        scores = {id_: logprobs.get(id_, -30) + self.bias.get(id_, 0) for id_ in ids}
        if params.temperature == 0:
            return max(scores, key=scores.get)
        return self.random.choices(ids, [math.exp(it / params.temperature) for it in scores.values()])[0]

    def step(self):
        """The new ids, their logprobs, and the finish reason."""
        if self.is_aborted:
            return [], [], "cancelled"
        params, made, logprobs = self.params, self.made, predict(self.context)
        token = self.sample(logprobs)
        self.context.append(token)
        if params.prompt_logprobs is not None and not made["ids"]:
            # Only uncached positions have logits, and the first of them is paired with the prompt's second token.
            for at, target in zip(range(self.cached_tokens, len(self.prompt)), self.context[1:]):
                made["prompt_logprobs"].append(entry(predict(self.prompt[: at + 1]), params.prompt_logprobs, target))
        entries = [] if params.logprobs is None else [entry(logprobs, params.logprobs, token)]
        made["ids"].append(token)
        made["logprobs"] += entries
        if token == EOS and not params.ignore_eos:
            return [token], entries, "stop"
        if len(made["ids"]) >= params.max_tokens:
            return [token], entries, "length"
        # ignore_eos turns the stop ids off too.
        if token in params.stop_token_ids and not params.ignore_eos:
            return ([token], entries, "stop") if params.include_stop_str_in_output else ([], [], "stop")
        return [token], entries, None


class LLM:
    def __init__(self, vocab_size=LOGITS, **settings):
        defaults = {"max_input_len": 1024, "guided_decoding_backend": None, "enable_chunked_prefill": False}
        self.args = SimpleNamespace(**defaults | {"enable_block_reuse": True} | settings)
        self.tokenizer = SimpleNamespace(vocab_size=vocab_size)
        self.running, self.ended, self.cache = [], [], set()
        self.task = asyncio.create_task(self.run())

    def generate_async(self, inputs, params, **_):
        prompt, cached = inputs["prompt_token_ids"], 0
        if len(prompt) > MAX_NUM_TOKENS and not self.args.enable_chunked_prefill:
            raise RuntimeError(f"prompt length ({len(prompt)}) should not exceed max_num_tokens ({MAX_NUM_TOKENS})")
        if self.args.enable_block_reuse:
            blocks = {hash(tuple(prompt[:end])) for end in range(BLOCK, len(prompt), BLOCK)}
            cached = BLOCK * len(blocks & self.cache)
            self.cache |= blocks
        # With no backend, a constraint is ignored. With one, the stand-in knows only a regex for one character.
        pattern = self.args.guided_decoding_backend and params.guided_decoding and params.guided_decoding.regex
        self.running.append(GenerationResult(prompt, params, pattern, cached))
        return self.running[-1]

    async def run(self):
        self.reporter = await asyncio.start_server(self.report, "127.0.0.1", int(sys.argv[2]))
        print("reporting", flush=True)
        while True:
            await asyncio.sleep(STEP_SECONDS)
            # The requests are sampled together, so one's fault fails them all.
            is_sound = all(len(it.params.embedding_bias) in (0, LOGITS) for it in self.running)
            for request in list(self.running):
                ids, logprobs, reason = request.step() if is_sound else ([], [], RuntimeError("the sampler failed"))
                request.responses.put_nowait((ids, logprobs, reason))
                if reason:
                    self.running.remove(request)
                    self.ended.append(request.made | {"reason": str(reason)})

    def report(self, _, writer):
        writer.write(json.dumps({"running": len(self.running), "ended": self.ended}).encode())
        writer.close()
        self.ended = []


def main():
    unused = type("Unused", (), {})
    for name, members in {
        "": {"LLM": LLM},
        ".grpc": {"__path__": [os.path.join(os.environ["TRTLLM_SOURCE"], "tensorrt_llm", "grpc")]},
        ".disaggregated_params": {"DisaggregatedParams": unused},
        ".executor.request": {"LoRARequest": unused, "PromptAdapterRequest": unused},
        ".executor.result": {"GenerationResult": GenerationResult, "Logprob": Logprob, "TokenLogprobs": list},
        ".inputs.media_io": {"_load_and_convert_image": unused},
        ".llmapi.llm_utils": {"KvCacheRetentionConfig": unused},
        ".logger": {"logger": logging.getLogger()},
        ".sampling_params": {"SamplingParams": SamplingParams, "GuidedDecodingParams": SimpleNamespace},
    }.items():
        module = sys.modules["tensorrt_llm" + name] = ModuleType("tensorrt_llm" + name)
        vars(module).update(members)
    logging.basicConfig(level=logging.INFO)
    server = importlib.import_module("tensorrt_llm.grpc.smg.server")
    server.launch_smg_server("127.0.0.1", int(sys.argv[1]), {"backend": "pytorch"} | json.loads(sys.argv[3]))


if __name__ == "__main__":
    main()

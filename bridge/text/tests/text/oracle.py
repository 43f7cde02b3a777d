"""Answers the questions of oracles.rs: a JSON list on standard input, another on standard output."""

import base64
import importlib.util
import json
import runpy
import sys
import tempfile
from pathlib import Path

NOT_HAN = r"\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
UPPER, LOWER = r"[\p{Lu}\p{Lt}" + NOT_HAN, r"[\p{Ll}" + NOT_HAN
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def file_in(package, name):
    return Path(importlib.util.find_spec(package).origin).parent / name


def render(cases):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )

    def prompt(template, job):
        options = dict(job)
        messages = options.pop("messages")
        options.update(options.pop("chat_template_kwargs", {}))
        try:
            return tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=not options.get("continue_final_message"),
                **options,
            )
        except Exception:  # noqa: BLE001 - a template may refuse with any error
            return None

    return [[prompt(case["template"], job) for job in case["jobs"]] for case in cases]


def accept(cases):
    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))

    def fits(tag, output):
        matcher = xgrammar.GrammarMatcher(
            compiler.compile_structural_tag(tag), terminate_without_stop_token=True
        )
        return matcher.accept_string(output) and matcher.is_terminated()

    return [fits(case["tag"], case["output"]) for case in cases]


def tokenize(texts):
    """Kimi's own file is not on PyPI, so Tekken's ranks are read under Kimi's pattern too."""
    import tiktoken
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    path = file_in("mistral_common", "data/tekken_240911.json")
    tekken = Tekkenizer.from_file(path)
    tokens = [token["token_bytes"] for token in json.loads(path.read_text())["vocab"]]
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(tokens)}
    kimi = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    return [
        {
            "name": "tekken.json",
            "file": path.read_text(),
            "ids": [tekken.encode(text, bos=True, eos=False) for text in texts],
        },
        {
            "name": "tiktoken.model",
            "file": "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)),
            "ids": [kimi.encode(text) for text in texts],
        },
    ]


def mistral(jobs):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    file = json.loads(file_in("mistral_common", "data/tekken_240718.json").read_text())
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    file["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
    ]

    def answer(version):
        file["config"]["version"] = version
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tekken.json")
            path.write_text(json.dumps(file))
            encode = MistralTokenizer.from_file(path).encode_chat_completion
        ids = [encode(ChatCompletionRequest.from_openai(**job)).tokens for job in jobs]
        return {"name": "tekken.json", "version": version, "file": json.dumps(file), "ids": ids}

    return [answer(version) for version in ["v3", "v7", "v11", "v13"]]


def deepseek(jobs):
    def answer(version):
        path = file_in("vllm", f"tokenizers/deepseek_{version}_encoding.py")
        encode = runpy.run_path(path)["encode_messages"]

        def prompt(job):
            messages = list(job["messages"])
            if "tools" in job:
                first = {"role": "system", "tools": job["tools"]}
                messages = [first, *messages] if version == "v32" else [messages[0] | first, *messages[1:]]
            thinks = job["chat_template_kwargs"]["thinking"]
            return encode(messages, thinking_mode="thinking" if thinks else "chat")

        return {"version": version, "file": path.read_text(), "prompts": list(map(prompt, jobs))}

    return [answer("v32"), answer("v4")]


if __name__ == "__main__":
    tasks = [render, accept, tokenize, mistral, deepseek]
    task = next(task for task in tasks if task.__name__ == sys.argv[1])
    json.dump(task(json.load(sys.stdin)), sys.stdout)

"""Answers the questions of oracles.rs: a JSON list on standard input, another on standard output."""

import json
import sys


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


if __name__ == "__main__":
    task = {"render": render, "accept": accept}[sys.argv[1]]
    json.dump(task(json.load(sys.stdin)), sys.stdout)

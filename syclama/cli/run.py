"""syclama run"""

import argparse
import time
from pathlib import Path

from sycl_backend import Error
from syclama.cli import options
from syclama.cli.console import interruptible, say, sum_up, write
from syclama.llm import LLM
from syclama.llm.host import Command
from syclama.llm.responder import too_long

HELP = "continue a prompt"
_DEFAULT_ROOM = 4096  # tokens to generate into, if neither -n nor -c says


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, n_ctx="the prompt and what is generated")
    prompt = parser.add_argument_group("prompt").add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt", help="the text to continue, as it is, with no chat template")
    prompt.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds it")
    options.add_generating_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    text = arguments.prompt if arguments.file is None else options.read_text(arguments.file)
    model, limit = options.read_model(arguments), vars(arguments).get("max_tokens")
    with interruptible():
        if "n_ctx" in arguments and model._tokenizer.surely_exceeds(
            text, n_ctx := arguments.n_ctx or model.n_ctx_train
        ):
            raise too_long(None, n_ctx)
        if not (prompt := model.tokenize(text, special=True)):
            raise Error("the prompt is empty")
        # Unasked, the context stays within the training length, unless the prompt is past it already.
        spare = model.n_ctx_train - len(prompt)
        room = limit if limit is not None else min(spare, _DEFAULT_ROOM) if spare > 0 else _DEFAULT_ROOM
        with options.read_llm(arguments, model, Command(only_prompt=prompt), n_ctx=len(prompt) + room) as llm:
            _generate(arguments, llm, prompt, limit)


def _generate(arguments: argparse.Namespace, llm: LLM, prompt: list[int], limit: int | None) -> None:
    began, first_token = time.perf_counter(), 0.0
    for piece in llm.complete(prompt, stream=True):
        first_token = first_token or time.perf_counter()
        write(piece.text)
    ended, usage, cut_off = time.perf_counter(), piece.usage, piece.finish_reason == "length"
    n_read, n_generated = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens

    say("")
    if cut_off and n_generated != limit:
        say(f"warning: generation stopped because the context of {len(prompt) + n_generated} tokens is full; raise -c")
    sum_up(llm, arguments.explain)
    say(_speed("prompt", n_read, n_read, first_token - began - llm._host.saving_seconds))
    say(_speed("generation", n_generated, n_generated - cut_off, ended - first_token))


def _speed(what: str, count: int, steps: int, seconds: float) -> str:
    """The first generated token comes from the prompt's pass, so generation has a step fewer than tokens."""
    return f"{what}: {count} tokens" + (f" in {seconds:.2f} s, {steps / seconds:.1f} tokens/s" if steps > 0 else "")

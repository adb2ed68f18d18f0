"""syclama run"""

import argparse
from pathlib import Path

from sycl_backend import Error
from syclama.cli import options
from syclama.cli.console import interruptible, say, speeds, sum_up, write
from syclama.cli.repeated import Once
from syclama.llm import LLM
from syclama.llm.engine import Command
from syclama.llm.input_processor import too_long
from syclama.options import Preferred

HELP = "continue a prompt"
_DEFAULT_ROOM = 4096  # tokens to generate into, if neither -n nor -c says


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, n_ctx="the prompt and what is generated")
    prompt = parser.add_argument_group("prompt").add_mutually_exclusive_group()
    prompt.add_argument("-p", "--prompt", action=Once, help="the text to continue, as it is, with no chat template")
    prompt.add_argument(
        "-f", "--file", action=Once, type=Path, help="a UTF-8 file that holds it (default: standard input)"
    )
    options.add_generating_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    text = options.read_given(arguments, arguments.prompt, arguments.file)
    if text is None:
        text = options.read_piped() or arguments.misuse(
            "one of the arguments -p/--prompt -f/--file is required, or a prompt on standard input"
        )
    model, limit = options.read_model(arguments), vars(arguments).get("max_tokens")
    with interruptible():
        n_ctx = vars(arguments).get("n_ctx")
        if not n_ctx or isinstance(n_ctx, Preferred):
            n_ctx = model.n_ctx_train
        if model.tokenizer.surely_exceeds(text, n_ctx):
            raise too_long(None, n_ctx)
        if not (prompt := model.tokenize(text, special=True)):
            raise Error("the prompt is empty")
        # Only -c takes the context past the training length, where a model's text falls apart.
        room = _DEFAULT_ROOM if limit is None else limit
        default_n_ctx = min(len(prompt) + room, model.n_ctx_train)
        with options.read_llm(arguments, model, Command(only_prompt=prompt), n_ctx=default_n_ctx) as llm:
            _generate(arguments, llm, prompt, limit)


def _generate(arguments: argparse.Namespace, llm: LLM, prompt: list[int], limit: int | None) -> None:
    for piece in llm.complete(prompt, stream=True):
        write(piece.text)
    say("")
    if piece.finish_reason == "length" and (n_generated := piece.usage.completion_tokens) != limit:
        say(f"warning: generation stopped because the context of {len(prompt) + n_generated} tokens is full; raise -c")
    sum_up(llm, arguments.explain)
    say("\n".join(speeds(llm._engine.only_sequences)))

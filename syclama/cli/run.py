"""`syclama run` continues one prompt as it is, with no chat template."""

import argparse
from contextlib import closing
from pathlib import Path

from sycl_backend import Error
from syclama.cli import flags, loading
from syclama.cli.console import interruptible, say, write
from syclama.cli.repeated import Once
from syclama.cli.summary import speeds, sum_up
from syclama.llm.engine import Engine
from syclama.llm.input_processor import too_long
from syclama.llm.request import CompletionRequest
from syclama.model import Model

HELP = "continue a prompt"
_DEFAULT_ROOM = 4096  # The context has room for this many new tokens, if neither -n nor -c says otherwise.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser, n_ctx="the prompt and what is generated")
    add = parser.add_argument_group("prompt").add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", action=Once, help="the text to continue, as it is, with no chat template")
    add("-f", "--file", action=Once, type=Path, help="a UTF-8 file that holds it (default: standard input)")
    flags.add_generating_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    text = loading.read_given(arguments, arguments.prompt, arguments.file)
    if text is None:
        text = loading.read_piped()
        if not text:
            arguments.usage_error(
                "one of the arguments -p/--prompt -f/--file is required, or a prompt on standard input"
            )
    model = loading.read_model(arguments)
    max_tokens = vars(arguments).get("max_tokens")
    with interruptible():
        prompt = _tokenize(model, text, vars(arguments).get("n_ctx"))
        # Only -c takes the context past the training length, where a model's text falls apart.
        room = _DEFAULT_ROOM if max_tokens is None else max_tokens
        default_n_ctx = min(len(prompt) + room, model.n_ctx_train)
        with loading.start_engine(arguments, model, only_prompt=prompt, n_ctx=default_n_ctx) as engine:
            _generate(engine, prompt, max_tokens, arguments.explain)


def _tokenize(model: Model, text: str, n_ctx_flag: object) -> list[int]:
    """A text that cannot fit is refused first, since tokenizing megabytes takes seconds."""
    longest = n_ctx_flag if isinstance(n_ctx_flag, int) and n_ctx_flag else model.n_ctx_train
    if model.tokenizer.surely_exceeds(text, longest):
        raise too_long(None, longest)
    prompt = model.tokenize(text, special=True)
    if not prompt:
        raise Error("the prompt is empty")
    return prompt


def _generate(engine: Engine, prompt: list[int], max_tokens: int | None, explains: bool) -> None:
    (answer,) = engine.input_processor.complete(CompletionRequest(prompts=[prompt], needs_room=False))
    with closing(engine.stream([answer])) as deltas:
        for delta in deltas:
            write("".join(part.text for part in delta.parts))
    say("")
    n_generated = answer.sequence.n_generated
    if delta.finish == "length" and n_generated != max_tokens:
        say(f"warning: generation stopped because the context of {len(prompt) + n_generated} tokens is full; raise -c")
    sum_up(engine, explains)
    say("\n".join(speeds([answer.sequence])))

"""syclama run"""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from sycl_backend import Error
from syclama.cli import options
from syclama.cli.console import explain, interruptible, progress, say
from syclama.cli.options import bounded
from syclama.context import Context, check_fits
from syclama.tokenizer import Tokenizer

HELP = "continue a prompt"
_DEFAULT_ROOM = 4096  # tokens to generate into, if neither -n nor -c says


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "the prompt and what is generated")
    prompt = parser.add_argument_group("prompt").add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt", help="the text to continue, as it is, with no chat template")
    prompt.add_argument("-f", "--file", type=Path, help="a UTF-8 file that holds it")
    add = parser.add_argument_group("generation").add_argument
    add(
        "-n",
        "--predict",
        "--n-predict",
        type=bounded(int, -2),
        default=-1,
        metavar="N",
        help="tokens to generate (default: -1, to the end)",
    )
    add("--temp", "--temperature", type=bounded(float, 0), default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--top-k", type=bounded(int, 0), default=40, metavar="N", help="0 is off (default: 40)")
    add("--top-p", type=bounded(float, 0, 1), default=0.95, metavar="P", help="1 is off (default: 0.95)")
    add("--min-p", type=bounded(float, 0, 1), default=0.05, metavar="P", help="0 is off (default: 0.05)")
    add("-s", "--seed", type=bounded(int, -1), default=-1, metavar="N", help="(default: -1, random)")
    options.add_explain(add)


def run(arguments: argparse.Namespace) -> None:
    text = arguments.prompt if arguments.file is None else options.read_text(arguments.file)
    network, device = options.open_network(arguments)
    with interruptible():
        tokenizer = Tokenizer(network.weights.file)
        prompt = tokenizer.encode(text, special=True)
        if not prompt:
            raise Error("the prompt is empty")
        limit = arguments.predict if arguments.predict >= 0 else None
        # Unasked, the context stays within the training length, unless the prompt is past it already.
        spare = network.n_ctx_train - len(prompt)
        room = limit if limit is not None else min(spare, _DEFAULT_ROOM) if spare > 0 else _DEFAULT_ROOM
        layout = options.plan_context(arguments, network, device, len(prompt) + room)
        check_fits(0, len(prompt), layout.settings.n_ctx)
        layout.check_prompt(0, len(prompt))
        context = options.load_context(device, layout, tokenizer)
        say(f"device: {device.facts.describe()}")
        _generate(arguments, context, tokenizer, prompt, limit)


def _generate(
    arguments: argparse.Namespace, context: Context, tokenizer: Tokenizer, prompt: list[int], limit: int | None
) -> None:
    sampling = arguments.temp, arguments.top_k, arguments.top_p, arguments.min_p, arguments.seed
    stream, count = tokenizer.stream(), 0
    times = [time.perf_counter()]  # the start, the prompt's end, and each later step's
    with ExitStack() as showing:
        report = showing.enter_context(progress())

        def on_batch(length: int) -> None:
            if length < len(prompt):
                report(f"prompt of {len(prompt)} tokens", length, len(prompt))
            else:
                times.append(time.perf_counter())
                showing.close()

        context._on_batch = on_batch
        for token in context.generate(prompt, limit, *sampling):
            _write(stream.push(token))
            count += 1
    _write(stream.flush())

    say("")
    if count != limit and len(prompt) + count == context.n_ctx:
        say(f"warning: generation stopped because the context of {context.n_ctx} tokens is full; raise -c")
    if arguments.explain:
        explain(context.plans)
    say(_speed("prompt", len(prompt), len(prompt), times[1] - times[0]))
    say(_speed("generation", count, len(times) - 2, times[-1] - times[1]))


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _speed(what: str, count: int, steps: int, seconds: float) -> str:
    """The first generated token comes from the prompt's pass, so generation has a step fewer than tokens."""
    return f"{what}: {count} tokens" + (f" in {seconds:.2f} s, {steps / seconds:.1f} tokens/s" if steps else "")

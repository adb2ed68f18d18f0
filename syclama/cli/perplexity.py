"""syclama perplexity"""

import argparse
from pathlib import Path

from syclama.cli import options
from syclama.cli.console import bounded, explain, interruptible, progress, say
from syclama.context import Context
from syclama.perplexity import cut_chunks, estimates

HELP = "measure perplexity on a text as llama-perplexity does, to see what a cache type costs"
_DEFAULT_CHUNK = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, n_ctx=f"{_DEFAULT_CHUNK}; it is the size of a chunk")
    add = parser.add_argument_group("text").add_argument
    add("-f", "--file", type=Path, required=True, help="a UTF-8 file")
    add("--chunks", type=bounded(int, -1), default=-1, metavar="N", help="the most to score (default: all)")
    options.add_explain(add)


def run(arguments: argparse.Namespace) -> None:
    text = options.read_text(arguments.file)
    model = options.read_model(arguments)
    with interruptible():
        tokenizer, settings = model._tokenizer, options.read_settings(arguments, model._network, n_ctx=_DEFAULT_CHUNK)
        with progress() as report:
            layout = model._layout(settings, report)
        chunks = cut_chunks(tokenizer.encode(text), settings.n_ctx, tokenizer.bos_id if tokenizer.add_bos else None)
        chunks = chunks[: arguments.chunks] if arguments.chunks > 0 else chunks
        layout.check_prompt(settings.n_ctx // 2, settings.n_ctx - 1)
        context = Context(engine := model._engine(layout), frozenset)
        say(f"device: {model._devices}")
        for number, estimate in enumerate(estimates(context, chunks, settings.n_ubatch), 1):
            say(f"chunk {number} of {len(chunks)}: {estimate.value:.4f}")
    if arguments.explain:
        explain(engine)
    say(f"scored {estimate.n_scored} tokens, with K {settings.type_k} and V {settings.type_v}")
    print(f"Final estimate: PPL = {estimate.value:.4f} +/- {estimate.error:.5f}")

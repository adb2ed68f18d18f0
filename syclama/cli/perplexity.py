"""`syclama perplexity` scores a text as llama-perplexity does. divergence.py has its comparison of cache types."""

import argparse
from functools import partial
from pathlib import Path

from syclama.cli import divergence, flags, loading
from syclama.cli.console import bounded, interruptible, say
from syclama.cli.progress import progress
from syclama.cli.repeated import Once
from syclama.cli.summary import explain
from syclama.context import Context
from syclama.divergence import recall_chunks
from syclama.files import read_text
from syclama.fitting import alone
from syclama.model import Model
from syclama.perplexity import cut_chunks, estimates
from syclama.runtime.model_settings import require_generation
from syclama.runtime.settings import ContextSettings

HELP = "measure perplexity on a text as llama-perplexity does, or what cache settings cost beside an f16 cache"
_DEFAULT_CHUNK = 512
_COMPARED_CHUNK = 2048  # A cache's errors show only in a longer context.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = f"{_DEFAULT_CHUNK}, or up to {_COMPARED_CHUNK} when comparing; it is the size of a chunk"
    flags.add_model_arguments(parser, n_ctx=sizes, int8_prefill="auto, or off when comparing")
    group = parser.add_argument_group("text")
    add_source = group.add_mutually_exclusive_group(required=True).add_argument
    add_source("-f", "--file", action=Once, type=Path, help="a UTF-8 file")
    about = "compare caches on random tokens said twice, which only far keys predict"
    add_source("--recall", action="store_true", help=about)
    about = "the most to score (default: all, or 1 to recall)"
    group.add_argument("--chunks", type=bounded(int, -1), default=-1, metavar="N", help=about)
    about = f"compare these caches with an f16 one (default: that of -ctk and -ctv, or else {divergence.USUAL_CACHES})"
    group.add_argument("--kl-divergence", action=Once, nargs="?", const="", metavar="K/V:EXACT,...", help=about)
    flags.add_explain(group.add_argument)


def run(arguments: argparse.Namespace) -> None:
    text = None if arguments.recall else read_text(arguments.file)
    compares = arguments.recall or arguments.kl_divergence is not None
    model = loading.read_model(arguments)
    require_generation(model.network)
    with interruptible():
        tokenizer = model.tokenizer
        tokens = [] if text is None else tokenizer.encode(text)
        bos = tokenizer.bos_id if tokenizer.add_bos else None
        default_chunk = _DEFAULT_CHUNK
        if compares:
            default_chunk = min(_COMPARED_CHUNK, model.n_ctx_train)
            if tokens:  # A short text gets a shorter chunk.
                default_chunk = min(default_chunk, max(len(tokens), _DEFAULT_CHUNK))
        # The rounding of int8 would hide a good cache's small error, so a comparison has it only on request.
        int8_prefill = "off" if compares else "auto"
        together = partial(divergence.all_settings, arguments.kl_divergence or "") if compares else alone
        settings = loading.read_settings(arguments, model, together, n_ctx=default_chunk, int8_prefill=int8_prefill)
        if text is None:
            chunks = recall_chunks(tokenizer.normal_token_ids, settings.n_ctx, max(arguments.chunks, 1), bos)
        else:
            chunks = cut_chunks(tokens, settings.n_ctx, bos)
            if arguments.chunks > 0:
                chunks = chunks[: arguments.chunks]
        if compares:
            divergence.compare(model, together(settings), chunks, arguments.recall, arguments.explain)
        else:
            _print_perplexity(model, settings, chunks, arguments.explain)


def _print_perplexity(model: Model, settings: ContextSettings, chunks: list[list[int]], explains: bool) -> None:
    with progress() as report:
        memory_plan = model.plan_memory(settings, report)
    memory_plan.check_prefill(settings.n_ctx // 2, settings.n_ctx - 1)  # The second half of a chunk is scored.
    executor = model.new_executor(memory_plan)
    context = Context(executor, end_ids=frozenset)  # Nothing is generated, so no token ends the text.
    say(f"device: {model.devices}")
    for number, estimate in enumerate(estimates(context, chunks, settings.n_ubatch), 1):
        say(f"chunk {number} of {len(chunks)}: {estimate.value:.4f}")
    if explains:
        explain(executor)
    say(f"scored {estimate.n_scored} tokens, with K {settings.type_k} and V {settings.type_v}")
    print(f"Final estimate: PPL = {estimate.value:.4f} +/- {estimate.error:.5f}")

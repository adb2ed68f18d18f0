"""syclama perplexity"""

import argparse
from pathlib import Path

from syclama.cli import divergence, options
from syclama.cli.console import bounded, explain, interruptible, progress, say
from syclama.cli.repeated import Once
from syclama.context import Context
from syclama.divergence import recall_chunks
from syclama.files import read_text
from syclama.model import Model
from syclama.perplexity import cut_chunks, estimates
from syclama.runtime.model_settings import require_generation
from syclama.runtime.settings import ContextSettings

HELP = "measure perplexity on a text as llama-perplexity does, or what cache settings cost beside an f16 cache"
_DEFAULT_CHUNK, _COMPARED_CHUNK = 512, 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = f"{_DEFAULT_CHUNK}, or up to {_COMPARED_CHUNK} when comparing; it is the size of a chunk"
    options.add_model_arguments(parser, n_ctx=sizes)
    group = parser.add_argument_group("text")
    source, add = group.add_mutually_exclusive_group(required=True).add_argument, group.add_argument
    source("-f", "--file", action=Once, type=Path, help="a UTF-8 file")
    source(
        "--recall", action="store_true", help="compare caches on random tokens said twice, which only far keys predict"
    )
    add(
        "--chunks",
        type=bounded(int, -1),
        default=-1,
        metavar="N",
        help="the most to score (default: all, or 1 to recall)",
    )
    add(
        "--kl-divergence",
        action=Once,
        nargs="?",
        const="",
        metavar="K/V:EXACT,...",
        help=f"compare these caches with an f16 one (default: that of -ctk and -ctv, or else {divergence.USUAL})",
    )
    options.add_explain(add)


def run(arguments: argparse.Namespace) -> None:
    text = None if arguments.recall else read_text(arguments.file)
    model, compares = options.read_model(arguments), arguments.recall or arguments.kl_divergence is not None
    require_generation(model.network)
    with interruptible():
        tokenizer = model.tokenizer
        tokens, bos = [] if text is None else tokenizer.encode(text), tokenizer.bos_id if tokenizer.add_bos else None
        size = min(_COMPARED_CHUNK, model.n_ctx_train, max(len(tokens) or _COMPARED_CHUNK, _DEFAULT_CHUNK))
        settings = options.read_settings(arguments, model, n_ctx=size if compares else _DEFAULT_CHUNK)
        if text is None:
            chunks = recall_chunks(tokenizer.normal_token_ids, settings.n_ctx, max(arguments.chunks, 1), bos)
        else:
            chunks = cut_chunks(tokens, settings.n_ctx, bos)[: arguments.chunks if arguments.chunks > 0 else None]
        if compares:
            compared = divergence.compared_settings(arguments.kl_divergence, settings)
            return divergence.compare(model, compared, chunks, arguments)
        _print_perplexity(model, settings, chunks, arguments.explain)


def _print_perplexity(model: Model, settings: ContextSettings, chunks: list[list[int]], explains: bool) -> None:
    with progress() as report:
        memory_plan = model.plan_memory(settings, report)
    memory_plan.check_prefill(settings.n_ctx // 2, settings.n_ctx - 1)
    context = Context(executor := model.new_executor(memory_plan), frozenset)
    say(f"device: {model.devices}")
    for number, estimate in enumerate(estimates(context, chunks, settings.n_ubatch), 1):
        say(f"chunk {number} of {len(chunks)}: {estimate.value:.4f}")
    if explains:
        explain(executor)
    say(f"scored {estimate.n_scored} tokens, with K {settings.type_k} and V {settings.type_v}")
    print(f"Final estimate: PPL = {estimate.value:.4f} +/- {estimate.error:.5f}")

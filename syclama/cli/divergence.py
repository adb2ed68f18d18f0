"""syclama perplexity --kl-divergence and --recall"""

import argparse
import re
from dataclasses import replace

from dequant import F16, cache_format
from graphs.cache import HeadLayout
from sycl_backend import Error, format_bytes
from syclama.cli.console import explain, progress, say
from syclama.context import Context
from syclama.divergence import Divergence, divergences
from syclama.layers.network import AttentionState
from syclama.model import Model
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings

USUAL = "q8_0,q4_0:0,q4_0,kv4/kv3,kv4/kv2"
_SETTING = re.compile(r"(\w+)(?:/(\w+))?(?::([0-9]{1,9}))?")


def compared_settings(listed: str, settings: ContextSettings) -> list[ContextSettings]:
    """With none listed, the command's own cache, or the usual ones if that is f16."""
    if not listed and not settings.type_k == settings.type_v == F16:
        return [settings]
    compared = []
    for text in (listed or USUAL).split(","):
        if not (parts := _SETTING.fullmatch(text.strip())):
            raise Error(f"{text!r} is not a cache setting; write TYPE, K/V or K/V:EXACT, as in {USUAL}")
        type_k, type_v = cache_format(parts[1]), cache_format(parts[2] or parts[1])
        kv_exact = int(parts[3]) if parts[3] else settings.kv_exact
        compared.append(replace(settings, type_k=type_k, type_v=type_v, kv_exact=kv_exact))
    return compared


def _bits(memory_plan: MemoryPlan) -> float:
    """Of a value with all its scales, without the exact ends."""
    settings, states = memory_plan.settings, [s for s in memory_plan.network.states if isinstance(s, AttentionState)]
    heads = (HeadLayout(s.head_dim, s.head_dim_v, settings.type_k, settings.type_v, latent=s.latent) for s in states)
    return (
        8
        * sum(head.token_bytes for head in heads)
        / max(sum(s.head_dim + s.head_dim_v * (not s.latent) for s in states), 1)
    )


def _cells(memory_plan: MemoryPlan, found: Divergence, recall: bool) -> dict[str, str]:
    settings = memory_plan.settings
    is_quantized = settings.type_k.quantized or settings.type_v.quantized
    return {
        "K": settings.type_k.name,
        "V": settings.type_v.name,
        "exact": str(settings.kv_exact * is_quantized),
        "bits": f"{_bits(memory_plan):.2f}",
        "cache": format_bytes(sum(own.kv_bytes for own in memory_plan.per_device)),
        "mean KL": f"{found.kl.value:.6f} +/- {found.kl.error:.6f}",
        "99% KL": f"{found.kl_99:.5f}",
        "same top token": f"{found.same_top.value:.1%} +/- {found.same_top.error:.1%}",
        "recalled" if recall else "right": f"{found.right.value:.1%} +/- {found.right.error:.1%}",
    }


def _print_table(rows: list[dict[str, str]]) -> None:
    widths = [max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]]
    for cells in (rows[0].keys(), ["-" * width for width in widths], *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str.rjust, cells, widths))} |")


def compare(
    model: Model, compared: list[ContextSettings], chunks: list[list[int]], arguments: argparse.Namespace
) -> None:
    with progress() as report:
        layouts = [model.plan_memory(own, report) for own in (replace(compared[0], type_k=F16, type_v=F16), *compared)]
    for memory_plan in layouts:
        memory_plan.check_prefill(len(chunks[0]) // 2, len(chunks[0]) - 1)
    engines = [model.new_executor(memory_plan) for memory_plan in layouts]
    say(f"device: {model.devices}")
    contexts = [Context(executor, frozenset) for executor in engines]
    for number, found in enumerate(divergences(contexts, chunks, max(compared[0].n_ubatch, 32)), 1):
        say(f"chunk {number} of {len(chunks)}: mean KL {', '.join(f'{each.kl.value:.6f}' for each in found[1:])}")
    for executor in engines if arguments.explain else ():
        explain(executor)
    say(f"scored {found[0].n_scored} tokens, in the second half of each chunk of {len(chunks[0])}")
    _print_table(
        [_cells(memory_plan, each, arguments.recall) for memory_plan, each in zip(layouts, found, strict=True)]
    )

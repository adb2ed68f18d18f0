"""`syclama perplexity --kl-divergence` and `--recall` print how far each cache setting strays from an f16 cache.

With --recall, each chunk holds a passage of random tokens twice, so only keys from far back can predict its second
half. In the table, "right" or "recalled" is how often the likeliest token is the one that comes next.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from dequant import F16, cache_format
from graphs.cache import HeadLayout
from sycl_backend import Error, format_bytes
from syclama.cli.console import say
from syclama.cli.progress import progress
from syclama.cli.summary import explain
from syclama.context import Context
from syclama.divergence import Divergence, divergences
from syclama.layers.network import AttentionState
from syclama.model import Model
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings

USUAL_CACHES = "q8_0,q4_0:0,q4_0,kv4/kv3,kv4/kv2"
# A setting is K/V:EXACT: K's type, V's type if it differs, and the number of last positions that are kept in FP16.
_SETTING = re.compile(r"(?P<k>\w+)(?:/(?P<v>\w+))?(?::(?P<exact>[0-9]{1,9}))?")
_SMALLEST_BATCH = 32  # oneDNN's attention paths need this many queries.


def compared_settings(listed: str, settings: ContextSettings) -> list[ContextSettings]:
    """Return the listed caches. With none listed it is the command's own cache, or the usual ones if that is f16."""
    is_f16 = settings.type_k == F16 and settings.type_v == F16
    if not listed and not is_f16:
        return [settings]
    compared = []
    for text in (listed or USUAL_CACHES).split(","):
        parts = _SETTING.fullmatch(text.strip())
        if not parts:
            raise Error(f"{text!r} is not a cache setting; write TYPE, K/V or K/V:EXACT, as in {USUAL_CACHES}")
        other = replace(settings, type_k=cache_format(parts["k"]), type_v=cache_format(parts["v"] or parts["k"]))
        compared.append(other.with_kv_exact(int(parts["exact"])) if parts["exact"] else other)
    return compared


def all_settings(listed: str, settings: ContextSettings) -> list[ContextSettings]:
    """Return the settings of the reference, an f16 cache without int8, and then those that are compared with it."""
    compared = compared_settings(listed, settings)
    return [replace(compared[0], type_k=F16, type_v=F16, int8_prefill="off"), *compared]


def compare(
    model: Model, contexts_settings: Sequence[ContextSettings], chunks: list[list[int]], is_recall: bool, explains: bool
) -> None:
    """Run the chunks through a context for each of `all_settings`, and print a table with a row for each."""
    reference = contexts_settings[0]
    chunk_size = len(chunks[0])
    with progress() as report:
        memory_plans = [model.plan_memory(settings, report) for settings in contexts_settings]
    for memory_plan in memory_plans:
        memory_plan.check_prefill(chunk_size // 2, chunk_size - 1)
    executors = [model.new_executor(memory_plan) for memory_plan in memory_plans]
    say(f"device: {model.devices}")
    # `end_ids` is a function. Nothing is generated here, so it returns no tokens.
    contexts = [Context(executor, end_ids=frozenset) for executor in executors]
    for number, results in enumerate(divergences(contexts, chunks, max(reference.n_ubatch, _SMALLEST_BATCH)), 1):
        means = ", ".join(f"{result.kl.value:.6f}" for result in results[1:])
        say(f"chunk {number} of {len(chunks)}: mean KL {means}")
    if explains:
        for executor in executors:
            explain(executor)
    say(f"scored {results[0].n_scored} tokens, in the second half of each chunk of {chunk_size}")
    _print_table([_row(plan, result, is_recall) for plan, result in zip(memory_plans, results, strict=True)])


def _bits_per_value(memory_plan: MemoryPlan) -> float:
    """Count a quantized value with its share of the scales. The positions that are kept in FP16 are left out."""
    settings = memory_plan.settings
    n_bytes = 0.0
    n_values = 0
    for state in memory_plan.network.states:
        if isinstance(state, AttentionState):
            head = HeadLayout(state.head_dim, state.head_dim_v, settings.type_k, settings.type_v, latent=state.latent)
            n_bytes += head.token_bytes
            n_values += state.head_dim if state.latent else state.head_dim + state.head_dim_v
    return 8 * n_bytes / max(n_values, 1)


def _row(memory_plan: MemoryPlan, result: Divergence, is_recall: bool) -> dict[str, str]:
    settings = memory_plan.settings
    return {
        "K": settings.type_k.name,
        "V": settings.type_v.name,
        "exact": str(settings.kv_exact if settings.is_quantized else 0),
        "bits": f"{_bits_per_value(memory_plan):.2f}",
        "cache": format_bytes(sum(plan.kv_bytes for plan in memory_plan.per_device)),
        "mean KL": f"{result.kl.value:.6f} +/- {result.kl.error:.6f}",
        "99% KL": f"{result.kl_99:.5f}",
        "same top token": f"{result.same_top.value:.1%} +/- {result.same_top.error:.1%}",
        "recalled" if is_recall else "right": f"{result.right.value:.1%} +/- {result.right.error:.1%}",
    }


def _print_table(rows: list[dict[str, str]]) -> None:
    """Print a Markdown table, with its columns aligned."""
    titles = list(rows[0])
    widths = [max(len(title), *(len(row[title]) for row in rows)) for title in titles]
    rule = ["-" * width for width in widths]
    for cells in (titles, rule, *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str.rjust, cells, widths))} |")

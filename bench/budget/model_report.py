"""Runs `syclama-test-ops budget -m MODEL`: it prints a whole model's computed speed, and where the time goes."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bench.budget.cards import HOST_WAIT_SECONDS, LAUNCH_SECONDS, LIMITS
from bench.budget.model import Estimate, ModelBudget
from bench.budget.report import assumptions
from bench.speed import synthetic
from gguf_io import GGUFFile
from sycl_backend import Error, format_bytes
from syclama.cli.console import say
from syclama.files import open_model_file
from syclama.fitting import flags_of
from syclama.options import LLMOptions
from syclama.runtime.streaming.crossing import ASSUMED_LINK_BYTES_PER_SECOND
from syclama.runtime.streaming_report import streaming_figures


def open_model(name: str) -> GGUFFile:
    """Open a GGUF file, or describe `synthetic:NAME[:TYPE][:LAYERS]`, which here has all of its layers by default."""
    return synthetic.describe(name) if name.lower().startswith(synthetic.PREFIX) else open_model_file(name)


def model_assumptions(card: str) -> str:
    limits = LIMITS[card]
    return (
        f"{assumptions(card)}.\n"
        f"A launch costs {LAUNCH_SECONDS * 1e6:g} us and a wait for the host {HOST_WAIT_SECONDS * 1e6:g} us. "
        f"It takes {limits.sub_groups_to_fill_memory:,.0f} sub-groups to fill memory. "
        "oneDNN goes at assumed rates, and tokens pick their experts uniformly at random.\n"
        "Prefill at a length is the whole prompt of that length, from an empty cache."
    )


def _breakdown(estimate: Estimate) -> Iterator[str]:
    yield f"  {'kernel':<30}{'launches':>10}{'ms':>11}{'share':>8}{'instructions':>14}{'memory':>11}{'launching':>11}"
    for name, total in sorted(estimate.totals.items(), key=lambda item: -item[1].seconds):
        share = total.seconds / estimate.totals.seconds
        yield (
            f"  {name:<30}{total.n_launches:>10,.0f}{total.seconds * 1e3:>11,.3f}{share:>8.1%}"
            f"{total.on_instructions * 1e3:>14,.3f}{total.on_memory * 1e3:>11,.3f}{total.on_launching * 1e3:>11,.3f}"
        )
    for key, variant in estimate.choices.items():
        yield f"  {key}: {variant}"


def _as_json(name: str, estimate: Estimate) -> dict[str, Any]:
    return {
        "name": name,
        "computed_tokens_per_second": estimate.tokens_per_second,
        "computed_seconds": estimate.totals.seconds,
        "kernels": {kernel: asdict(total) | {"seconds": total.seconds} for kernel, total in estimate.totals.items()},
        "choices": {str(key): variant for key, variant in estimate.choices.items()},
    }


def run(arguments: argparse.Namespace) -> int:
    """Print the prefill of `depth` tokens, and the step that follows it. `-p` chooses between them by name."""
    depth = arguments.depth
    n_tokens = arguments.n_tokens
    n_sequences = arguments.n_parallel or 1
    names = ("type_k", "type_v", "n_ubatch", "n_parallel", "int8_prefill")
    given = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    n_ctx = max(arguments.n_ctx or 0, n_sequences * (depth + n_tokens))
    options = LLMOptions.from_keywords(given | {"n_ctx": n_ctx, "spec_type": "none"})
    link = 1e9 * arguments.link if arguments.link else ASSUMED_LINK_BYTES_PER_SECOND
    file = open_model(arguments.model)
    fits = arguments.fit != "off"
    budget = ModelBudget(arguments.card, file, options, dump=arguments.dump, fits=fits, link_bytes_per_second=link)
    memory_plan = budget.memory_plan
    settings = memory_plan.settings
    if n_tokens * n_sequences > settings.n_ubatch:
        raise Error(f"a step of {n_tokens * n_sequences} tokens does not fit a batch of {settings.n_ubatch}; raise -ub")

    step_name = f"step of {n_sequences} x {n_tokens} tokens at depth {depth:,}"
    jobs = {f"prefill of {depth:,} tokens": lambda: budget.prefill(depth)}
    jobs[step_name] = lambda: budget.step(depth, n_tokens, n_sequences)
    chosen = [name for name in jobs if arguments.pattern.search(name)]
    if not chosen:
        raise Error(f"{arguments.pattern.pattern!r} matches neither 'prefill' nor 'step'")

    show = print if arguments.output == "console" else say
    show(model_assumptions(arguments.card))
    show(f"{arguments.model}: K {settings.type_k}, V {settings.type_v}, batches of {settings.n_ubatch:,}")
    if (excess := memory_plan.kv_bytes + memory_plan.workspace_bytes - budget.room(memory_plan)) > 0:
        show(f"It needs {format_bytes(excess)} more memory than this card has, and is costed as if it fitted.")
    if streaming := streaming_figures(memory_plan):
        show(
            f"With {flags_of(budget.placement, memory_plan)}, a batch of {streaming['min_batch']:,} tokens or more "
            f"streams {format_bytes(streaming['bytes_per_batch'])} over a link of {link / 1e9:g} GB/s."
        )
    if len(chosen) > 1 and (reason := budget.why_not_costed(n_tokens * n_sequences)):
        show(f"The step is left out: {reason}.")
        chosen.remove(step_name)
    if arguments.output == "json":
        print(json.dumps([_as_json(name, jobs[name]()) for name in chosen], indent=1))
        return 0
    for name in chosen:
        estimate = jobs[name]()
        print(f"\n{name}, computed: {estimate.tokens_per_second:,.1f} t/s, {estimate.totals.seconds * 1e3:,.2f} ms")
        print(*_breakdown(estimate), sep="\n", flush=True)
    return 0

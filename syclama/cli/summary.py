"""What a command prints after generating: its speeds, its drafts, and with --explain the kernels that ran."""

from collections import abc

from syclama.cli.console import say
from syclama.generation import Sequence
from syclama.llm.engine import Engine
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.first_run import explain_check
from syclama.runtime.fit import kernel_choices
from syclama.runtime.layer_split import describe_card
from syclama.runtime.streaming_report import describe_streaming


def explain(executor: ModelExecutor) -> None:
    """Print the tuner's kernels, what the first-run check found, the attention paths, and any use of int8."""
    cards = [runner for runner in executor.runners if not runner.memory_plan.shard.is_host]
    lines = []
    for card in cards:
        if len(cards) > 1:
            lines.append(f"{describe_card(card.memory_plan.network)}:")
        lines += kernel_choices(card.device, card.memory_plan)
        lines += explain_check(card.device, card.memory_plan)
    lines += [f"attention {plan}" for plan in executor.plans.values()]
    lines += map(str, executor.int8_uses)
    lines += describe_streaming(executor.memory_plan)
    caches = [plan.expert_cache for plan in executor.memory_plan.per_device]
    lines += [f"expert cache: room for {cache}" for cache in caches if cache.n_slots]
    say("\n".join(lines))


def sum_up(engine: Engine, explains: bool) -> None:
    if explains:
        explain(engine.executor)
    if engine.draft_source:
        totals = engine.stats().totals
        drafted = totals["drafted_tokens"]
        accepted = totals["accepted_tokens"]
        rate = f" ({accepted / drafted:.0%})" if drafted else ""
        say(f"draft: {accepted} of {drafted} tokens accepted{rate}")
    experts = engine.executor.expert_totals
    if n_used := experts["hits"] + experts["misses"]:
        hits = experts["hits"]
        say(f"expert cache: {hits} of {n_used} were hits ({hits / n_used:.0%}), and {experts['copied']} were copied in")


def speeds(sequences: abc.Sequence[Sequence]) -> list[str]:
    """Return a line for the prefill of an answer's sequences, and one for their decode."""
    n_prefilled = 0
    n_generated = 0
    n_decode_steps = 0
    prefill_seconds = 0.0
    decode_seconds = 0.0
    for sequence in sequences:
        if "prefilled" not in sequence.times:
            continue
        n_prefilled += sequence.n_prompt - (sequence.n_cached or 0)
        n_generated += sequence.n_generated
        n_decode_steps += sequence.n_steps
        seconds = sequence.seconds()
        prefill_seconds += seconds[0]
        decode_seconds += seconds[1]
    return [
        _speed("prompt", n_prefilled, n_prefilled, prefill_seconds),
        _speed("generation", n_generated, n_decode_steps, decode_seconds),
    ]


def _speed(phase: str, n_tokens: int, n_timed: int, seconds: float) -> str:
    """The first generated token comes from prefill, so decode has timed fewer tokens than it counts."""
    rate = f" in {seconds:.2f} s, {n_timed / seconds:.1f} tokens/s" if n_timed > 0 and seconds > 0 else ""
    return f"{phase}: {n_tokens} tokens{rate}"

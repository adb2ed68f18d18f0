"""syclama plan"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from dequant import CACHE_FORMATS, cache_format
from graphs.attention import Plan
from graphs.tuning import tuner_of
from sycl_backend import Device, default_backend, format_bytes
from sycl_backend.generations import CARDS
from syclama.cli import options
from syclama.files import open_model_file
from syclama.options import LONGEST_CONTEXT, LLMOptions, checked
from syclama.ranks.wire import RankId
from syclama.runtime.batch import BatchShape
from syclama.runtime.fit import affordable_plan
from syclama.runtime.lengths import Lengths, what_would_fit
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import settings_for
from syclama.runtime.settings import ContextSettings

HELP = "print the memory that a model and context will take, without loading weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "--for", dest="card", type=str.lower, choices=CARDS, help="plan for this Arc card, which need not be here"
    )
    options.add_options(parser.add_argument, ["n_parallel"], n_parallel="as for run; chat has 1, and serve 4")
    options.add_draft_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _room(memory_plan: MemoryPlan, device: Device | None) -> int:
    """The bytes that are free for it. Those of a card that is not here all are."""
    if memory_plan.shard.is_host:
        device = default_backend().host(memory_plan.facts)
    return device.free_bytes() if device else memory_plan.facts.hardware.memory_bytes


def _room_beside_weights(device: Device | None, memory_plan: MemoryPlan) -> int:
    return _room(memory_plan, device) - memory_plan.weights_bytes


def _layouts(arguments: argparse.Namespace) -> tuple[dict[str, tuple[MemoryPlan, int]], dict[str, int]]:
    """Each device's with its room, under a title, and each cache type's longest context. No other rank starts."""
    placement, file = options.read_placement(arguments), options.open_file(arguments)
    layouts: dict[str, tuple[MemoryPlan, int]] = {}
    for rank in range(size := placement.n_ranks):
        device = None if arguments.card else placement.device_at(RankId(rank, size, rank, size))
        network = placement.shard_for(file, device.facts if device else CARDS[arguments.card], rank)
        asked = checked(LLMOptions, given := options.read_options(arguments, network))
        draft = open_model_file(asked["model_draft"]) if asked["model_draft"] else None
        settings = settings_for(network, asked, given.get("n_parallel", 0), draft)
        settings = replace(settings, head=None, draft=None) if rank else settings
        facts = tuner_of(device).facts() if device else network.weights.facts
        memory_plan = affordable_plan(network, facts, settings, partial(_room_beside_weights, device))
        if not rank:
            n_ubatch = ContextSettings.parse(n_ctx="max", n_ubatch=asked["n_ubatch"], n_batch=asked["n_batch"]).n_ubatch
            unlimited = replace(settings, n_ctx=LONGEST_CONTEXT, n_ubatch=n_ubatch)
            longest = _longest_contexts(memory_plan, unlimited, device) if network.generates else {}
        titled = {"device": memory_plan, "CPU": memory_plan.host} if memory_plan.host else {f"rank {rank}": memory_plan}
        layouts |= {title: (each, _room(each, device)) for title, each in titled.items()}
    return layouts, longest


def _longest_contexts(memory_plan: MemoryPlan, settings: ContextSettings, device: Device | None) -> dict[str, int]:
    """What `-c max` would take."""
    lengths = Lengths(memory_plan.network, memory_plan.facts, settings, partial(_room_beside_weights, device))
    formats = sorted(map(cache_format, CACHE_FORMATS), key=lambda format: -format.bits)
    return {each.name: lengths.longest(each, each) for each in formats}


def _states(memory_plan: MemoryPlan) -> Counter[str]:
    return sum((state.figures() for state in memory_plan.states), Counter[str]())


def _layer_notes(memory_plan: MemoryPlan) -> Iterator[str]:
    figures, n_layers = _states(memory_plan), sum(map(memory_plan.shard.runs_layer, memory_plan.network.layers))
    if exact := figures["exact_bytes"]:
        what = (
            f"The first 4 and last {memory_plan.settings.kv_exact} or more positions"
            if memory_plan.settings.kv_exact
            else "Open groups"
        )
        yield f"{what} are kept in FP16: {format_bytes(exact)} of the cache."
    if count := figures["windowed_layers"]:
        saving = format_bytes(figures["window_saving_bytes"])
        yield f"{count} of {n_layers} layers keep a window of {figures['window']} tokens, which saves {saving}."
    if count := figures["recurrent_layers"]:
        size = format_bytes(figures["recurrent_bytes"])
        yield f"{count} of {n_layers} layers are recurrent: {size} of the cache, at any length."
    if count := figures["borrowing_layers"]:
        yield f"{count} of {n_layers} layers read an earlier layer's cache."
    if count := figures["latent_layers"]:
        yield f"{count} of {n_layers} layers keep one latent for K and V, in K's type."
    if head := memory_plan.head:
        size = format_bytes(head.weights_bytes + head.kv_bytes + head.workspace_bytes)
        yield f"The draft head takes {size} of all this; --spec-type none leaves it out."


def _sizes(memory_plan: MemoryPlan) -> dict[str, int]:
    sizes = {"weights": memory_plan.weights_bytes, "kv": memory_plan.kv_bytes, "workspace": memory_plan.workspace_bytes}
    return sizes | {"total": sum(sizes.values())}


def _plans(memory_plan: MemoryPlan) -> list[Plan]:
    batches = (BatchShape.of((size, memory_plan.settings.n_ctx, 1)) for size in (memory_plan.settings.n_ubatch, 1))
    return list(dict.fromkeys(plan for batch in batches for plan in memory_plan.attention.plans(batch).values()))


def _figures(memory_plan: MemoryPlan, room: int) -> dict[str, Any]:
    sizes = _sizes(memory_plan)
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "attention_workspace_bytes": memory_plan.attention.workspace_bytes,
        "window_saving_bytes": _states(memory_plan)["window_saving_bytes"],
        "recurrent_bytes": _states(memory_plan)["recurrent_bytes"],
        "exact_bytes": _states(memory_plan)["exact_bytes"],
        "kv_exact": memory_plan.settings.kv_exact if _states(memory_plan)["exact_bytes"] else 0,
        "n_ctx": memory_plan.settings.n_ctx,
        "device": memory_plan.facts.hardware.name,
        "fits": sizes["total"] <= room,
        "attention": [
            {"path": p.path, "workspace_bytes": p.workspace_bytes, "reasons": p.reasons} for p in _plans(memory_plan)
        ],
    }


def _print(memory_plan: MemoryPlan, room: int) -> None:
    facts, settings, sizes = memory_plan.facts, memory_plan.settings, _sizes(memory_plan)
    for_attention = format_bytes(memory_plan.attention.workspace_bytes)
    notes = {
        "kv": f"{settings.n_ctx} tokens, K {settings.type_k}, V {settings.type_v}",
        "workspace": f"batches of {settings.n_ubatch}; {for_attention} of it for attention",
        "total": f"of {format_bytes(room)} free on {facts.hardware.describe()}",
    }
    for name, size in sizes.items():
        label = "KV cache" if name == "kv" else name
        print(f"{label:<10}{size:>16,} bytes {format_bytes(size):>11}   {notes.get(name, '')}".rstrip())
    for line in _layer_notes(memory_plan):
        print(f"\n{line}")
    if sizes["total"] > room:
        print(f"\nIt does not fit: {what_would_fit(memory_plan, room - sizes['weights'])}")


def run(arguments: argparse.Namespace) -> None:
    layouts, longest = _layouts(arguments)
    first, first_room = next(iter(layouts.values()))
    if arguments.json:
        parts = [{"part": title} | _figures(*own) for title, own in layouts.items()]
        whole = {"fits": all(part["fits"] for part in parts), "parts": parts, "longest_contexts": longest}
        print(json.dumps(_figures(first, first_room) | whole, indent=2))
        return
    for title, (memory_plan, room) in layouts.items():
        if len(layouts) > 1:
            print(f"{title}:" if memory_plan is first else f"\n{title}:")
        _print(memory_plan, room)
    if longest:
        print(f"\nThe longest contexts that fit, of the {first.network.n_ctx_train:,} tokens that it was trained for:")
        for size, names in groupby(longest, longest.get):
            print(f"{f'{size:,}' if size else 'none':>10}  {', '.join(names)}")
    print("\nAttention with the context full:", *_plans(first), sep="\n")

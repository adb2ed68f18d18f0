"""syclama plan"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from graphs.attention import Plan
from graphs.tuning import tuner_of
from sycl_backend import footprint, format_bytes
from sycl_backend.generations import CARDS
from syclama.cli import options
from syclama.ranks.wire import Seat
from syclama.runtime.fit import what_would_fit
from syclama.runtime.layout import Layout, Span

HELP = "print the memory that a model and context will take, without loading weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, str(options.DEFAULT_CONTEXT))
    parser.add_argument(
        "--for", dest="card", type=str.lower, choices=CARDS, help="plan for this Arc card, which need not be here"
    )
    options.add_slots(parser.add_argument, 0, "plan for a server with this many slots; chat has one")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _layouts(arguments: argparse.Namespace) -> dict[str, Layout]:
    """Each device's, under a title. No other rank is started."""
    placement, file = options.read_placement(arguments), options.open_file(arguments)
    layouts: dict[str, Layout] = {}
    for rank in range(size := placement.n_ranks):
        device = None if arguments.card else placement.device_at(Seat(rank, size, rank, size))
        network = placement.part_for(file, device.facts if device else CARDS[arguments.card], rank)
        settings = options.read_settings(arguments, network, options.DEFAULT_CONTEXT)
        layout = Layout(network, tuner_of(device).facts() if device else network.weights.facts, settings)
        layouts |= {"device": layout, "CPU": layout.host} if layout.host else {f"rank {rank}": layout}
    return layouts


def _layer_notes(layout: Layout) -> Iterator[str]:
    n_layers = sum(map(layout.part.runs, range(len(layout.network.states))))
    if windows := [pool.shape.window for pool in layout.pools.values() if pool.shape.window]:
        saving = format_bytes(layout.window_saving_bytes)
        yield f"{len(windows)} of {n_layers} layers keep a window of {windows[0]} tokens, which saves {saving}."
    if layout.state_pools:
        size = format_bytes(footprint(layout.state_buffers))
        yield f"{len(layout.state_pools)} of {n_layers} layers are recurrent: {size} of the cache, at any length."
    if borrowing := n_layers - len(layout.pools) - len(layout.state_pools):
        yield f"{borrowing} of {n_layers} layers read an earlier layer's cache."


def _sizes(layout: Layout) -> dict[str, int]:
    sizes = {"weights": layout.network.weights.nbytes, "kv": layout.kv_bytes, "workspace": layout.workspace_bytes}
    return sizes | {"total": sum(sizes.values())}


def _plans(layout: Layout) -> list[Plan]:
    batches = ([Span(size, layout.settings.n_ctx, 1)] for size in (layout.settings.n_ubatch, 1))
    return list(dict.fromkeys(plan for batch in batches for plan in layout.plans(batch).values()))


def _figures(layout: Layout) -> dict[str, Any]:
    sizes = _sizes(layout)
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "attention_workspace_bytes": layout.attention_bytes,
        "window_saving_bytes": layout.window_saving_bytes,
        "recurrent_bytes": footprint(layout.state_buffers),
        "n_ctx": layout.settings.n_ctx,
        "device": layout.facts.name,
        "fits": sizes["total"] <= layout.facts.memory_bytes,
        "attention": [
            {"path": p.path, "workspace_bytes": p.workspace_bytes, "reasons": p.reasons} for p in _plans(layout)
        ],
    }


def _print(layout: Layout) -> None:
    facts, settings, sizes = layout.facts, layout.settings, _sizes(layout)
    notes = {
        "kv": f"{settings.n_ctx} tokens, K {settings.type_k}, V {settings.type_v}",
        "workspace": f"batches of {settings.n_ubatch}; {format_bytes(layout.attention_bytes)} of it for attention",
        "total": f"of {format_bytes(facts.memory_bytes)} on {facts.describe()}",
    }
    for name, size in sizes.items():
        label = "KV cache" if name == "kv" else name
        print(f"{label:<10}{size:>16,} bytes {format_bytes(size):>11}   {notes.get(name, '')}".rstrip())
    for line in _layer_notes(layout):
        print(f"\n{line}")
    if sizes["total"] > facts.memory_bytes:
        print(f"\nIt does not fit: {what_would_fit(layout, facts.memory_bytes - sizes['weights'])}")


def run(arguments: argparse.Namespace) -> None:
    layouts = _layouts(arguments)
    first = next(iter(layouts.values()))
    if arguments.json:
        parts = [{"part": title} | _figures(layout) for title, layout in layouts.items()]
        print(json.dumps(_figures(first) | {"fits": all(part["fits"] for part in parts), "parts": parts}, indent=2))
        return
    for title, layout in layouts.items():
        if len(layouts) > 1:
            print(f"{title}:" if layout is first else f"\n{title}:")
        _print(layout)
    print("\nAttention with the context full:", *_plans(first), sep="\n")

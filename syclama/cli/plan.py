"""syclama plan"""

import argparse
import json
from collections.abc import Iterator

from sycl_backend import footprint, format_bytes
from sycl_backend.generations import CARDS
from syclama.cli import options
from syclama.models import describe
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


def _layout(arguments: argparse.Namespace) -> Layout:
    if arguments.card is None:
        return options.plan_context(arguments, *options.open_network(arguments), options.DEFAULT_CONTEXT)
    network = describe(options.open_file(arguments), CARDS[arguments.card])
    return Layout(network, CARDS[arguments.card], options.read_settings(arguments, network, options.DEFAULT_CONTEXT))


def _layer_notes(layout: Layout) -> Iterator[str]:
    n_layers = len(layout.network.states)
    if windows := [pool.shape.window for pool in layout.pools.values() if pool.shape.window]:
        saving = format_bytes(layout.window_saving_bytes)
        yield f"{len(windows)} of {n_layers} layers keep a window of {windows[0]} tokens, which saves {saving}."
    if layout.state_pools:
        size = format_bytes(footprint(layout.state_buffers))
        yield f"{len(layout.state_pools)} of {n_layers} layers are recurrent: {size} of the cache, at any length."
    if borrowing := n_layers - len(layout.pools) - len(layout.state_pools):
        yield f"{borrowing} of {n_layers} layers read an earlier layer's cache."


def run(arguments: argparse.Namespace) -> None:
    layout = _layout(arguments)
    network, facts, settings = layout.network, layout.facts, layout.settings
    batches = ([Span(size, settings.n_ctx, 1)] for size in (settings.n_ubatch, 1))
    plans = list(dict.fromkeys(plan for batch in batches for plan in layout.plans(batch).values()))
    sizes = {"weights": network.weights.nbytes, "kv": layout.kv_bytes, "workspace": layout.workspace_bytes}
    sizes["total"] = sum(sizes.values())
    if arguments.json:
        figures = {f"{name}_bytes": size for name, size in sizes.items()}
        paths = [{"path": p.path, "workspace_bytes": p.workspace_bytes, "reasons": p.reasons} for p in plans]
        rest = {
            "attention_workspace_bytes": layout.attention_bytes,
            "window_saving_bytes": layout.window_saving_bytes,
            "recurrent_bytes": footprint(layout.state_buffers),
            "n_ctx": settings.n_ctx,
            "device": facts.name,
            "fits": sizes["total"] <= facts.memory_bytes,
        }
        print(json.dumps(figures | rest | {"attention": paths}, indent=2))
        return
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
    print("\nAttention with the context full:", *plans, sep="\n")

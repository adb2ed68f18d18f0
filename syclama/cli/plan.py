"""syclama plan"""

import argparse
import json

from sycl_backend import format_bytes
from sycl_backend.generations import CARDS
from syclama.cli import options
from syclama.models import describe
from syclama.runtime.fit import what_would_fit
from syclama.runtime.layout import Layout

HELP = "print the memory that a model and context will take, without loading weights"
_DEFAULT_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, str(_DEFAULT_CONTEXT))
    parser.add_argument(
        "--for", dest="card", type=str.lower, choices=CARDS, help="plan for this Arc card, which need not be here"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _layout(arguments: argparse.Namespace) -> Layout:
    if arguments.card is None:
        return options.plan_context(arguments, *options.open_network(arguments), _DEFAULT_CONTEXT)
    network = describe(options.open_file(arguments), CARDS[arguments.card])
    return Layout(network, CARDS[arguments.card], options.read_settings(arguments, network, _DEFAULT_CONTEXT))


def run(arguments: argparse.Namespace) -> None:
    layout = _layout(arguments)
    network, facts, settings = layout.network, layout.facts, layout.settings
    plans = [
        plan for size in dict.fromkeys((settings.n_ubatch, 1)) for plan in layout.plans(size, settings.n_ctx).values()
    ]
    sizes = {"weights": network.weights.nbytes, "kv": layout.kv_bytes, "workspace": layout.workspace_bytes}
    sizes["total"] = sum(sizes.values())
    if arguments.json:
        figures = {f"{name}_bytes": size for name, size in sizes.items()}
        paths = [{"path": p.path, "workspace_bytes": p.workspace_bytes, "reasons": p.reasons} for p in plans]
        rest = {
            "attention_workspace_bytes": layout.attention_bytes,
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
    if sizes["total"] > facts.memory_bytes:
        print(f"\nIt does not fit: {what_would_fit(layout, facts.memory_bytes - sizes['weights'])}")
    print("\nAttention with the context full:", *plans, sep="\n")

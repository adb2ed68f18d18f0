"""syclama plan"""

import argparse
import json

from sycl_backend import format_bytes
from syclama.cli import options

HELP = "print the memory that a model and context will take, without loading weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "4096")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    network, device = options.open_network(arguments)
    layout = options.plan_context(arguments, network, device, 4096)
    settings = layout.settings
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
            "device": device.facts.name,
        }
        print(json.dumps(figures | rest | {"attention": paths}, indent=2))
        return
    notes = {
        "kv": f"{settings.n_ctx} tokens, K {settings.type_k}, V {settings.type_v}",
        "workspace": f"batches of {settings.n_ubatch}; {format_bytes(layout.attention_bytes)} of it for attention",
        "total": f"of {format_bytes(device.facts.memory_bytes)} on {device.facts.describe()}",
    }
    for name, size in sizes.items():
        label = "KV cache" if name == "kv" else name
        print(f"{label:<10}{size:>16,} bytes {format_bytes(size):>11}   {notes.get(name, '')}".rstrip())
    print("\nAttention with the context full:", *plans, sep="\n")

"""`syclama plan` prints the memory that a model and its context will take. It loads no weight and starts no rank.

A rank is one of the processes that share a model. A `MemoryPlan` lists the buffers of one device, and its `host` is the
plan for the layers or experts that are left to the CPU. "Facts" are what planning knows of a device: its hardware, and
what tuning found. An attention `Plan` names the way in which attention will be computed (its "path"), and says why.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any

from dequant import CACHE_FORMATS, cache_format
from gguf_io import GGUFFile
from graphs.attention import Plan
from graphs.tuning import tuner_of
from sycl_backend import DeviceFacts, Error, format_bytes
from sycl_backend.generations import ARC_CARDS, card_named
from syclama.cli import flags, loading
from syclama.fitting import Fit, choose, flags_of, shortage_of
from syclama.options import LONGEST_CONTEXT, LLMOptions
from syclama.placement import Placement
from syclama.ranks.wire import RankId
from syclama.runtime.batch import BatchShape
from syclama.runtime.fit import affordable_plan, room_on
from syclama.runtime.int8_report import planned_uses
from syclama.runtime.layer_split import describe_layers
from syclama.runtime.lengths import ContextLengths
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import settings_for
from syclama.runtime.projector import inspect_projector
from syclama.runtime.room import Room, draft_plan, margins
from syclama.runtime.settings import ContextSettings
from syclama.runtime.streaming_report import describe_streaming, streaming_figures

HELP = "print the memory that a model and context will take, without loading weights"


@dataclass(frozen=True)
class _Part:
    """The plan of one device, rank or draft model, and the bytes that are free for it."""

    title: str
    memory_plan: MemoryPlan
    free_bytes: int
    fits: bool


@dataclass(frozen=True)
class _Report:
    """All that the command prints. Of several ranks, only the first has flags and a table of contexts."""

    parts: list[_Part]
    shortage: str | None  # It says why the plan does not fit, and what would.
    flags: str
    margin_bytes: int
    longest_contexts: dict[str, int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser)
    about = "plan for this Arc card, or for several with commas between them, which need not be here: " + ", ".join(
        ARC_CARDS
    )
    parser.add_argument("--for", dest="cards", metavar="CARD", type=_cards, help=about)
    flags.add_options(parser.add_argument, ["n_parallel"], n_parallel="as for run; chat has 1, and serve 4")
    flags.add_draft_arguments(parser)
    flags.add_image_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _cards(text: str) -> tuple[DeviceFacts, ...]:
    try:
        return tuple(map(card_named, text.split(",")))
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status, which is 1 if the plan does not fit."""
    placement = loading.read_placement(arguments)
    if arguments.cards:
        placement = placement.on_absent_cards(arguments.cards)
    file, draft_file = loading.inspect_files(arguments)
    reports = [_plan_rank(arguments, placement, file, draft_file, rank) for rank in range(placement.n_ranks)]
    parts = [part for each in reports for part in each.parts]
    shortage = next((each.shortage for each in reports if each.shortage), None)
    report = replace(reports[0], parts=parts, shortage=shortage)
    if arguments.json:
        _print_json(report)
    else:
        _print_text(report)
    return 1 if shortage else 0


def _plan_rank(
    arguments: argparse.Namespace, placement: Placement, file: GGUFFile, draft_file: GGUFFile | None, rank: int
) -> _Report:
    rank_id = RankId(rank, placement.n_ranks, rank, placement.n_ranks)
    device = None if arguments.cards else placement.device_at(rank_id)
    network = placement.shard_for(file, device.facts if device else placement.absent_card_at(rank), rank)
    options = loading.read_options(arguments, network)
    image_encoder = None
    if rank == 0:
        image_encoder = inspect_projector(network, options, loading.read_repository(arguments), placement.threads)
    # Without --parallel, the plan is that of `syclama run`, which sets no memory aside for other sequences.
    asked = settings_for(network, options, draft_file, image_encoder, is_lone_sequence=options.n_parallel is None)
    if rank > 0:  # Only rank 0 drafts.
        asked = replace(asked, head=None, draft=None)
    facts = tuner_of(device).facts() if device else network.weights.facts
    room = room_on(device)
    fit = choose(placement, network, facts, asked, room)
    if fit.memory_plan:
        memory_plan = fit.memory_plan
        shortage = fit.shortage
    else:
        memory_plan = affordable_plan(fit.network, facts, fit.settings, room)
        shortage = shortage_of(memory_plan, room, placement.how_to_fit(facts))

    longest_contexts = {}
    if rank == 0 and network.generates:
        longest_contexts = _longest_contexts(fit, facts, options, room)
    chosen_flags = flags_of(fit.placement, memory_plan, has_dropped_head=bool(asked.head and not memory_plan.head))
    if asked.image_plan and not memory_plan.settings.image_plan:
        chosen_flags += " --no-mmproj"
    margin = margins(memory_plan, room)[-1]
    return _Report(_parts(memory_plan, rank, room), shortage, chosen_flags, margin, longest_contexts)


def _parts(memory_plan: MemoryPlan, rank: int, room: Room) -> list[_Part]:
    if memory_plan.earlier_cards:
        cards = (*memory_plan.earlier_cards, memory_plan)
        titled = {f"card {index}, {describe_layers(plan.network)}": plan for index, plan in enumerate(cards)}
    else:
        titled = {"device" if memory_plan.host else f"rank {rank}": memory_plan}
    if memory_plan.host:
        titled["CPU"] = memory_plan.host
    parts = [_part(title, plan, room(plan)) for title, plan in titled.items()]
    if draft := draft_plan(memory_plan):
        left = room(memory_plan) - memory_plan.kv_bytes - memory_plan.workspace_bytes
        parts.append(_part("draft model", draft, max(left, 0) - draft.unloaded_bytes))
    return parts


def _part(title: str, memory_plan: MemoryPlan, room_bytes: int) -> _Part:
    fits = memory_plan.kv_bytes + memory_plan.workspace_bytes <= room_bytes
    return _Part(title, memory_plan, room_bytes + memory_plan.unloaded_bytes, fits)


def _longest_contexts(fit: Fit, facts: DeviceFacts, options: LLMOptions, room: Room) -> dict[str, int]:
    """Return the size that `-c max` would give with this placement and each cache type, the largest type first."""
    # A small -c may have cut the batch, and fitting may have raised it.
    uncut = ContextSettings.from_options(replace(options, n_ctx=LONGEST_CONTEXT))
    unlimited = replace(fit.settings, n_ctx=LONGEST_CONTEXT, n_ubatch=max(uncut.n_ubatch, fit.settings.n_ubatch))
    lengths = ContextLengths(fit.network, facts, unlimited, room)
    formats = sorted(map(cache_format, CACHE_FORMATS), key=lambda format: -format.bits)
    return {format.name: lengths.longest(format, format) for format in formats}


def _sizes(memory_plan: MemoryPlan) -> dict[str, int]:
    sizes = {"weights": memory_plan.weights_bytes, "kv": memory_plan.kv_bytes, "workspace": memory_plan.workspace_bytes}
    return sizes | {"total": sum(sizes.values())}


def _attention_plans(memory_plan: MemoryPlan) -> list[Plan]:
    """Return the attention plans of prefill and of decode, with the context full."""
    settings = memory_plan.settings
    plans: list[Plan] = []
    for n_tokens in (settings.n_ubatch, 1):
        # The batch is one sequence, given as (new tokens, length with them, rows of logits).
        plans += memory_plan.attention.plans(BatchShape.of((n_tokens, settings.n_ctx, 1))).values()
    return list(dict.fromkeys(plans))


def _print_json(report: _Report) -> None:
    """The first part's fields also stand at the top level, since most models have only one part."""
    listed = [{"part": part.title} | _json_fields(part) for part in report.parts]
    whole = {
        "fits": not report.shortage,
        "shortage": report.shortage,
        "flags": report.flags,
        "margin_bytes": report.margin_bytes,
        "streaming": streaming_figures(report.parts[0].memory_plan),
        "parts": listed,
        "longest_contexts": report.longest_contexts,
    }
    print(json.dumps(_json_fields(report.parts[0]) | whole, indent=2))


def _table_in_file_bytes(memory_plan: MemoryPlan) -> int:
    """Return the size of the n-gram tables of this device's layers, which take none of its memory."""
    ngrams = memory_plan.network.ngrams
    return sum(ngrams[layer].table.tensor.nbytes for layer in ngrams if memory_plan.shard.runs_layer(layer))


def _json_fields(part: _Part) -> dict[str, Any]:
    memory_plan = part.memory_plan
    sizes = _sizes(memory_plan)
    figures = memory_plan.cache_figures()
    return {f"{name}_bytes": size for name, size in sizes.items()} | {
        "mapped_bytes": memory_plan.network.weights.mapped.nbytes,
        "table_in_file_bytes": _table_in_file_bytes(memory_plan),
        "attention_workspace_bytes": memory_plan.attention.workspace_bytes,
        "expert_cache_bytes": memory_plan.expert_cache_bytes,
        "image_encoder_bytes": memory_plan.own_image_plan.nbytes if memory_plan.own_image_plan else 0,
        "window_saving_bytes": figures["window_saving_bytes"],
        "recurrent_bytes": figures["recurrent_bytes"],
        "indexer_bytes": figures["indexer_bytes"],
        "exact_bytes": figures["exact_bytes"],
        "kv_exact": memory_plan.settings.kv_exact if figures["exact_bytes"] else 0,
        "n_ctx": memory_plan.settings.n_ctx,
        "n_ubatch": memory_plan.settings.n_ubatch,
        "device": memory_plan.facts.hardware.name,
        "free_bytes": part.free_bytes,
        "fits": part.fits,
        "attention": [
            {"path": plan.path, "workspace_bytes": plan.workspace_bytes, "reasons": plan.reasons}
            for plan in _attention_plans(memory_plan)
        ],
        "int8_uses": [asdict(use) for use in planned_uses(memory_plan)],
    }


def _print_text(report: _Report) -> None:
    parts = report.parts
    longest_contexts = report.longest_contexts
    first = parts[0].memory_plan
    for part in parts:
        if len(parts) > 1:
            print(f"{part.title}:" if part.memory_plan is first else f"\n{part.title}:")
        _print_part(part)
    if longest_contexts:
        print(
            f"\nThe longest contexts with this placement, of the {first.network.n_ctx_train:,} tokens that it was "
            f"trained for.\nAbove {first.settings.fit_ctx:,} tokens they leave a margin of "
            f"{format_bytes(report.margin_bytes)} (--fit-target), which -c N may use:"
        )
        for n_ctx, names in groupby(longest_contexts, longest_contexts.get):
            shown = f"{n_ctx:,}" if n_ctx else "none"
            print(f"{shown:>10}  {', '.join(names)}")
    print("\nAttention with the context full:", *_attention_plans(first), sep="\n")
    last_card = next(part.memory_plan for part in parts if part.memory_plan.shard.is_last)
    int8_uses = dict.fromkeys(str(use) for memory_plan in last_card.per_device for use in planned_uses(memory_plan))
    print("\nPrefill of a full batch:", *int8_uses, *describe_streaming(first), sep="\n")
    print(f"\nIt does not fit: {report.shortage}" if report.shortage else f"\nIt fits, with {report.flags}")


def _print_part(part: _Part) -> None:
    memory_plan = part.memory_plan
    settings = memory_plan.settings
    sizes = _sizes(memory_plan)
    for_attention = format_bytes(memory_plan.attention.workspace_bytes)
    remarks = {
        "kv": f"{settings.n_ctx} tokens, K {settings.type_k}, V {settings.type_v}",
        "workspace": f"batches of {settings.n_ubatch}; {for_attention} of it for attention",
        "total": f"of {format_bytes(part.free_bytes)} free on {memory_plan.facts.hardware.describe()}",
    }
    if mapped_bytes := memory_plan.network.weights.mapped.nbytes:
        remarks["weights"] = f"resident; {format_bytes(mapped_bytes)} more stay mapped from the file"
    for name, size in sizes.items():
        label = "KV cache" if name == "kv" else name
        print(f"{label:<10}{size:>16,} bytes {format_bytes(size):>11}   {remarks.get(name, '')}".rstrip())
    if table_bytes := _table_in_file_bytes(memory_plan):
        print(
            f"\nThe n-gram table, of {format_bytes(table_bytes)}, stays in the file. Each token reads a few rows of it."
        )
    for line in _cache_remarks(memory_plan):
        print(f"\n{line}")


def _cache_remarks(memory_plan: MemoryPlan) -> Iterator[str]:
    """Yield a sentence for each thing that makes the cache or the workspace larger or smaller than expected."""
    figures = memory_plan.cache_figures()
    n_layers = sum(1 for layer in memory_plan.network.layers if memory_plan.shard.runs_layer(layer))
    kv_exact = memory_plan.settings.kv_exact
    if exact_bytes := figures["exact_bytes"]:
        what = f"The first 4 and last {kv_exact} or more positions" if kv_exact else "Unfilled pages"
        yield f"{what} are kept in FP16: {format_bytes(exact_bytes)} of the cache."
    if count := figures["windowed_layers"]:
        saving = format_bytes(figures["window_saving_bytes"])
        yield f"{count} of {n_layers} layers keep a window of {figures['window']} tokens, which saves {saving}."
    if count := figures["recurrent_layers"]:
        size = format_bytes(figures["recurrent_bytes"])
        yield f"{count} of {n_layers} layers are recurrent: {size} of the cache, at any length."
    if count := figures["indexed_layers"]:
        size = format_bytes(figures["indexer_bytes"])
        n_chosen = figures["indexed_positions"]
        yield (
            f"{count} of {n_layers} layers attend to {n_chosen:,} positions that an indexer chooses, and densely in a "
            f"shorter context. Its keys take {size} of the cache."
        )
    if count := figures["borrowing_layers"]:
        yield f"{count} of {n_layers} layers read an earlier layer's cache."
    if count := figures["latent_layers"]:
        yield f"{count} of {n_layers} layers keep one latent for K and V, in K's type."
    if expert_cache_bytes := memory_plan.expert_cache_bytes:
        yield f"The cache of experts takes {format_bytes(expert_cache_bytes)} of the workspace (--moe-cache-mib)."
    if head := memory_plan.head:
        size = format_bytes(head.weights_bytes + head.kv_bytes + head.workspace_bytes)
        if memory_plan.settings.tapped_layers:
            taps = format_bytes(memory_plan.graph_builder.buffers.taps.place.buffer.nbytes)
            yield f"The DFlash drafter takes {size} of all this, and the hidden states that it reads take {taps}."
        else:
            yield f"The draft head takes {size} of all this; --spec-type none leaves it out."
    if image_plan := memory_plan.settings.image_plan:
        weights = format_bytes(image_plan.weights_bytes)
        workspace = format_bytes(image_plan.workspace_bytes)
        where = "of all this" if memory_plan.own_image_plan else "of host memory besides"
        yield (
            f"The image encoder takes {format_bytes(image_plan.nbytes)} {where}: {weights} of weights, and {workspace} "
            f"for tiles of up to {image_plan.max_tile_tokens} tokens; --no-mmproj leaves it out."
        )

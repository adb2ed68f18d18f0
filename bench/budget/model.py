"""Computes what a whole model would take on a card, from the command graphs that would run there.

The model is declared and its memory planned as `syclama plan --for` does it, so nothing is loaded or allocated. If
fitting leaves weights in host memory, link.py adds the time for which a streamed batch waits for them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from bench.budget.cards import HOST_WAIT_SECONDS, LIMITS
from bench.budget.link import Timeline, uses_link
from bench.budget.routing import Routing
from bench.budget.totals import Coster, Total, Totals
from bench.budget.work import Batch, Context
from gguf_io import GGUFFile
from graphs.attention.planner import GATE_QUERIES, path_tuning_key
from graphs.rows import Rows
from graphs.tuning.streaming import LINK_KEY
from sycl_backend import DeviceFacts, Error, HostStep, TuningKey
from sycl_backend.command_graph import Step as GraphStep
from sycl_backend.generations import CARDS
from syclama.fitting import choose
from syclama.layers.network import AttentionState, Network
from syclama.layers.step import Step
from syclama.models import declare_network
from syclama.options import LLMOptions
from syclama.placement import Placement
from syclama.runtime.batch import BatchShape, RowCounts
from syclama.runtime.fit import affordable_plan
from syclama.runtime.forward import GraphSizes
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import settings_for
from syclama.runtime.states import PAGE_SIZE, PagedState
from syclama.runtime.streaming.crossing import ASSUMED_LINK_BYTES_PER_SECOND
from syclama.sampling import Sampler

Choices = dict[TuningKey, str]
_HOST_BYTES = 1 << 50
_LAYER_START = "start of a layer"


class Estimate(NamedTuple):
    """The computed time of some tokens, and the candidates that it is for."""

    n_tokens: int
    totals: Totals
    choices: Choices

    @property
    def tokens_per_second(self) -> float:
        return self.n_tokens / self.totals.seconds


@dataclass(frozen=True)
class _ListeningFacts(DeviceFacts):
    """Notes each choice among candidates that an operation makes while it is recorded."""

    offers: dict[TuningKey, list[str]] = field(default_factory=dict, compare=False)

    def pick(self, key: TuningKey, variants: Iterable[str]) -> str | None:
        if variants := list(variants):
            self.offers[key] = variants
        return super().pick(key, variants)


def _layer_counts(network: Network) -> dict[int, int]:
    """Return the layers to record, each with the number of layers that it stands for.

    Layers are alike if their states and their tensors' types and shapes are. The first of each kind stands for itself,
    since it may do some work for all, and so does each layer that treats only the rows with outputs.
    """
    tensors = defaultdict(list)
    for name, tensor in network.weights.file.tensors.items():
        if name.startswith("blk."):
            _, layer_number, rest = name.split(".", 2)
            tensors[int(layer_number)].append((rest, tensor.type, tensor.shape))
    kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
    for layer in network.layers:
        place = max(layer + 1 - network.last_stateful_layer, 0)
        kinds[network.states[layer], frozenset(tensors[layer]), place].append(layer)
    counts = {}
    for first, *others in kinds.values():
        counts[first] = 1
        if others:
            counts[others[0]] = len(others)
    return counts


class _SomeLayers:
    """Stands in for a network, but has only some of its layers, and marks the step at which each of them starts."""

    def __init__(self, network: Network, layers: Iterable[int]) -> None:
        self._network = network
        self.layers = sorted(layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)

    def mix(self, step: Step, layer: int, x: Rows) -> Any:
        step.graph.steps.append(HostStep(_LAYER_START, lambda device, places: None, {"layer": layer}))
        return self._network.mix(step, layer, x)


def _steps_by_layer(steps: Iterable[GraphStep]) -> dict[int | None, list[GraphStep]]:
    """Cut a graph of `_SomeLayers` at its marks. The steps before the first layer come under None."""
    latest: list[GraphStep] = []
    by_layer: dict[int | None, list[GraphStep]] = {None: latest}
    for step in steps:
        if isinstance(step, HostStep) and step.name == _LAYER_START:
            latest = by_layer.setdefault(cast(int, step.arguments["layer"]), [])
        else:
            latest.append(step)
    return by_layer


class ModelBudget:
    """One model with one context on one card."""

    def __init__(
        self,
        card: str,
        file: GGUFFile,
        options: LLMOptions,
        tunes: bool = True,
        dump: Path | None = None,
        fits: bool = False,
        link_bytes_per_second: float = ASSUMED_LINK_BYTES_PER_SECOND,
    ) -> None:
        """If it `tunes`, each operation takes its fastest candidate, as with the tuner, and otherwise its first.

        If it `fits`, a model that is too large is placed as `--fit` would place it.
        """
        self._card = card
        self._tunes = tunes
        self._coster = Coster(card, dump)
        self._link_bytes_per_second = link_bytes_per_second
        facts = CARDS[card].with_tuning(rates=frozenset([(LINK_KEY, link_bytes_per_second)]))
        whole = declare_network(file, facts)
        settings = settings_for(whole, options, None, is_lone_sequence=options.n_parallel is None)
        fit = choose(Placement(fit=fits, absent_cards=(facts,)), whole, facts, settings, self.room)
        self.placement = fit.placement
        self._network = fit.network
        self.memory_plan = fit.memory_plan or affordable_plan(self._network, facts, settings, self.room)
        self._layer_counts = _layer_counts(self._network)

    def room(self, memory_plan: MemoryPlan) -> int:
        """Return the bytes that the weights leave of the card's memory. The host is taken to have enough."""
        if memory_plan.shard.is_host:
            return _HOST_BYTES
        return CARDS[self._card].hardware.memory_bytes - memory_plan.weights_bytes

    def why_not_costed(self, n_rows: int) -> str | None:
        """Say why a batch of `n_rows` has no computed time, which is so if the CPU does a part of it."""
        if self.memory_plan.shard.offload.n_layers:
            return "the CPU runs the attention of some layers"
        if self.memory_plan.host_multiplies and not self._is_streamed(n_rows):
            return f"in a batch of {n_rows:,}, the CPU multiplies the weights in host memory"
        return None

    def _is_streamed(self, n_rows: int) -> bool:
        crossing = self.memory_plan.crossing()
        return crossing is not None and crossing.streams(n_rows)

    def prefill(self, n_tokens: int) -> Estimate:
        """Cost a whole prompt from an empty cache, with logits for its last token."""
        n_ubatch = self.memory_plan.settings.n_ubatch
        batches = []
        for depth in range(0, n_tokens, n_ubatch):
            is_last = depth + n_ubatch >= n_tokens
            batches.append(Batch(min(n_ubatch, n_tokens - depth), depth, n_outputs=int(is_last)))
        choices = self._choose(batches[(len(batches) - 1) // 2])
        if batches[-1].n_tokens != batches[0].n_tokens:  # A smaller batch may have choices of its own.
            choices = self._choose(batches[-1]) | choices
        totals = Totals()
        for batch in batches:
            totals.add_all(self._cost(batch, choices, {}, with_link=True))
        return Estimate(n_tokens, totals, choices)

    def step(self, depth: int, n_tokens: int = 1, n_sequences: int = 1) -> Estimate:
        """Cost one step that gives logits for `n_tokens` more tokens of each sequence."""
        batch = Batch(n_tokens, depth, n_tokens, n_sequences)
        choices = self._choose(batch)
        return Estimate(batch.n_rows, self._cost(batch, choices, {}, with_link=True), choices)

    def _choose(self, batch: Batch) -> Choices:
        """Try each operation's candidates in turn, and keep the one with which `batch` takes least time."""
        offers: dict[TuningKey, list[str]] = {}
        # Our own kernel's shape is chosen before it is compared with the other attention paths.
        specs = self.memory_plan.attention.specs(self._shape(batch)).values()
        paths = [path_tuning_key(spec) for spec in specs if spec.n_queries >= GATE_QUERIES]
        choices = dict.fromkeys(paths, "tiled")
        self._cost(batch, choices, offers)
        offers |= {key: ["tiled", "onednn"] for key in paths}
        for key, variants in offers.items():
            choices[key] = variants[0]
            if self._tunes and len(variants) > 1:
                seconds = {variant: self._cost(batch, choices | {key: variant}, {}).seconds for variant in variants}
                choices[key] = min(seconds, key=seconds.__getitem__)
        return choices

    def _shape(self, batch: Batch) -> BatchShape:
        sequences = range(batch.n_sequences)
        n_ubatch = self.memory_plan.settings.n_ubatch
        rows = RowCounts.padded(dict.fromkeys(sequences, batch.n_tokens), n_ubatch)
        outputs = RowCounts.padded(dict.fromkeys(sequences, batch.n_outputs) if batch.n_outputs else {}, n_ubatch)
        return BatchShape(rows, outputs, dict.fromkeys(sequences, batch.depth + batch.n_tokens))

    def _cost(
        self, batch: Batch, choices: Choices, offers: dict[TuningKey, list[str]], with_link: bool = False
    ) -> Totals:
        """Add up one pass. `offers` gets the candidates of its operations. Choosing among those needs no link."""
        if reason := self.why_not_costed(batch.n_rows):
            raise Error(f"the budget knows only the card's time, and {reason}; use --fit off to cost the card alone")
        card = CARDS[self._card]
        facts = _ListeningFacts(card.hardware, offers=offers).with_tuning(fastest=frozenset(choices.items()))
        context = Context(facts, LIMITS[self._card], batch)
        totals = Totals()
        if with_link and self.memory_plan.host:
            timeline = Timeline(self._link_bytes_per_second)
            for steps, steps_context, _ in self._layer_steps(context, dict.fromkeys(self._network.layers, 1)):
                totals.add_all(timeline.run(steps, partial(self._coster.totals, context=steps_context)))
        else:
            for steps, steps_context, times in self._layer_steps(context, self._layer_counts):
                kernels = [step for step in steps if not uses_link(step)]
                totals.add_all(self._coster.totals(kernels, steps_context), times)
        builder = self.memory_plan.graph_builder
        n_outputs = batch.n_outputs * batch.n_sequences
        chunk_rows = builder.buffers.n_logit_rows
        for first in range(0, n_outputs, chunk_rows):
            count = min(chunk_rows, n_outputs - first)
            top_k = builder.top_k(facts, builder.buffers.logits.part(0, count), Sampler().n_candidates)
            totals.add_all(self._coster.totals(builder.logits(facts, first, count).steps + top_k.steps, context))
        totals.add("waiting for the host", Total(on_instructions=HOST_WAIT_SECONDS))
        return totals

    def _layer_steps(self, context: Context, counts: dict[int, int]) -> Iterator[tuple[list[GraphStep], Context, int]]:
        """Record the layers as `DeviceRunner` does. Yield each one's steps, with the number of layers like it."""
        batch = context.batch
        shape = self._shape(batch)
        planner = copy(self.memory_plan.attention)
        planner.facts = context.facts
        plans = planner.padded(planner.plans(shape), shape)
        sizes = GraphSizes(
            n_rows=shape.rows.sizes.n_rows,
            n_outputs=shape.outputs.sizes.n_rows,
            n_sequences=shape.rows.sizes.n_sequences,
            quantizes_pages=batch.depth % PAGE_SIZE + batch.n_tokens >= PAGE_SIZE,
            is_streamed=self._is_streamed(batch.n_rows),
        )
        network = _SomeLayers(self._network, counts)
        builder = copy(self.memory_plan.graph_builder)
        builder.network = cast(Network, network)
        for layer, steps in _steps_by_layer(builder.layers(context.facts, sizes, plans).steps).items():
            if layer is None:
                yield steps, context, 1
                continue
            layer_context = self._with_experts(context, layer)
            declared = self._network.states[layer]
            if isinstance(declared, AttentionState) and declared in plans:
                state = cast(PagedState, builder.state_of_layer[layer])
                index = state.index if declared.kv_source_layer is None else state.output_index
                fp16_index = index.fp16_index.buffer if index and index.fp16_index else None
                layer_context = replace(layer_context, layer_attention=plans[declared].spec, fp16_index=fp16_index)
                if declared.kv_source_layer is not None:  # Such a layer attends only from the rows with outputs.
                    depth = batch.depth + batch.n_tokens - batch.n_outputs
                    layer_context = replace(layer_context, batch=batch._replace(n_tokens=batch.n_outputs, depth=depth))
            yield steps, layer_context, counts[layer]

    def _with_experts(self, context: Context, layer: int) -> Context:
        network = self._network
        if layer not in network.experts:
            return context
        batch = context.batch
        n_rows = batch.n_rows if layer < network.last_stateful_layer else batch.n_outputs * batch.n_sequences
        n_used = network.hparams.size("expert_used_count")
        return replace(context, routing=Routing(n_rows, network.experts[layer].n_experts, n_used))

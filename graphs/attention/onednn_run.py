"""Running attention through oneDNN's graph: stage a range of keys, call the graph for blocks of rows, merge."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from dequant import F16, F32, Strided, convert
from dequant.convert import convert_kernel
from graphs.attention import tiled
from graphs.attention.call import AttentionCall, call_code
from graphs.attention.merge import PartialResults, merge, merge_kernel
from graphs.attention.onednn_layout import OnednnTiling, bucket, sdpa_shape, variant_name, workspace_regions
from graphs.attention.spec import Plan
from graphs.cache import HeadLayout, Segment
from sycl_backend import (
    Argument,
    CommandGraph,
    Device,
    DeviceFacts,
    Error,
    ExecutableGraph,
    HostStep,
    Kernel,
    Place,
    Pointer,
    constants,
    read_cl,
)
from sycl_backend.errors import DeviceFault
from sycl_backend.onednn import SdpaShape, compiled_sdpa

_PLACES = ("queries", "lse", "sinks", "bias", "slopes")


@cache
def _kernels(layout: HeadLayout, half: bool) -> dict[str, Kernel]:
    names = ("stage_keys", "stage_queries", "stage_mask", *(["clear_peaks", "find_peaks"] if half else []))
    text = constants(HALF_STAGING=half), call_code(layout), read_cl(__file__, "stage")
    return {name: Kernel(name, *text) for name in names}


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    """How many calls there are depends on the lengths at each replay, so the host directs them."""
    facts, layout = graph.facts, plan.spec.cache.layout
    half = facts.staging_type == "f16"
    grouped = facts.hardware.family == "gpu"
    kernels = [*_kernels(layout, half).values(), merge_kernel(layout, grouped, half), merge_kernel(layout, grouped)]
    if facts.staging_type != facts.hardware.onednn_type:
        kernels += [convert_kernel(F16, F32), convert_kernel(F32, F16)]
    places = {name: getattr(call, name) for name in _PLACES} | {"out": call.out.place, "workspace": workspace}
    places |= {"exact": call.exact.out, "exact_lse": call.exact.lse}
    graph.steps.append(HostStep(plan.path, _Step(facts, plan, call), places, tuple(kernels)))


class _Step:
    """One layer's attention in a recording."""

    def __init__(self, facts: DeviceFacts, plan: Plan, call: AttentionCall) -> None:
        self._facts, self._plan, self._call = facts, plan, call
        self._bound: tuple[object, _Run] | None = None

    def __call__(self, device: Device, places: dict[str, Pointer]) -> None:
        plan, variant = self._plan, variant_name(self._plan.spec.cache.layout)
        assert isinstance(plan.tiling, OnednnTiling)
        call = replace(self._call, out=replace(self._call.out, place=places["out"]), **{n: places[n] for n in _PLACES})  # type: ignore[arg-type]
        call = replace(call, exact=call.exact._replace(out=places["exact"], lse=places["exact_lse"]))
        if not (plan.tiling.optional and variant in device.failures):
            try:
                if not self._bound or self._bound[0] != places:
                    self._bound = places, _Run(device, plan, call, places["workspace"])
                return self._bound[1].attend()
            except Error as failure:
                if isinstance(failure, DeviceFault) or not plan.tiling.optional:
                    raise
                device.record_failure(variant, str(failure))
        spec = replace(plan.spec, n_keys=max(1, *(each.length - each.first_key for each in call.batch.segments)))
        offer, graph = tiled.propose(spec, self._facts, 0), CommandGraph(self._facts)
        tiled.record(graph, replace(plan, path="tiled", spec=spec, tiling=offer.tiling), call, places["workspace"])
        ExecutableGraph(device, graph).run()


class _Block(NamedTuple):
    tokens: range  # of the batch
    first_query: int  # of their sequence
    carry: bool  # an earlier chunk has left a result


class _Chunk(NamedTuple):
    """All that the work on some keys depends on."""

    sequence: int
    n_rows: int
    skipped: int
    padded_keys: int
    blocks: tuple[_Block, ...]


class _Ending(NamedTuple):
    blind: tuple[range, ...]  # tokens whose keys are all on other devices


class _Run:
    """It keeps what it built for its last batch, so that the next builds only the chunks that are new."""

    def __init__(self, device: Device, plan: Plan, call: AttentionCall, workspace: Pointer) -> None:
        assert isinstance(plan.tiling, OnednnTiling)
        self.device, self.spec, self.call, self.tiling = device, plan.spec, call, plan.tiling
        self.half = device.facts.staging_type == "f16"
        self.merge = partial(merge, grouped=device.hardware.family == "gpu")
        self.widens = device.facts.staging_type != device.hardware.onednn_type
        self.kernels = _kernels(self.spec.cache.layout, self.half)
        self.sizes = workspace_regions(self.spec, device.facts, self.tiling)
        starts = accumulate(self.sizes.values(), initial=0)
        self.memory = {name: workspace.at(start) for name, start in zip(self.sizes, starts, strict=False)}
        self.steps, self.actions = CommandGraph(device.facts), list[Callable[[], None]]()
        self.built: dict[Hashable, list[Callable[[], None]]] = {}
        # A CPU's scratchpad also depends on its instruction set and threads. Smaller calls keep it inside the plan.
        while device.hardware.kind == "cpu" and self.tiling.queries > 1 and not self._fits():
            self.tiling = self.tiling._replace(queries=self.tiling.queries // 2)

    def _shape(self, tiling: OnednnTiling) -> SdpaShape:
        return sdpa_shape(self.spec, self.device.hardware.onednn_type, tiling)

    def _fits(self) -> bool:
        return compiled_sdpa(self.device, self._shape(self.tiling)).scratch_bytes <= self.sizes["scratch"]

    def _launch(self, name: str, tasks: int, **given: Argument) -> None:
        known = self.memory | self.call.arguments(self.spec) | given
        kernel = self.kernels[name]
        self.steps.launch(kernel, tasks, 256, False, **{p.name: known[p.name] for p in kernel.parameters})

    def _flush(self) -> None:
        if self.steps.steps:
            self.actions.append(ExecutableGraph(self.device, self.steps).run)
            self.steps = CommandGraph(self.device.facts)

    def _convert(self, name: str, shape: SdpaShape, widen: bool = True) -> None:
        narrow, wide = Strided(self.memory[name], F16, 0, 0), Strided(self.memory[f"wide_{name}"], F32, 0, 0)
        convert(self.steps, *((narrow, wide) if widen else (wide, narrow)), (1, 1, shape.tensors[name].nbytes // 4))

    def attend(self) -> None:
        earlier, self.built = self.built, {}
        for work in self._schedule():
            self.built[work] = earlier[work] if work in earlier else self._build(work)
            for action in self.built[work]:
                action()

    def _schedule(self) -> Iterator[_Chunk | _Ending]:
        blind: list[range] = []
        for index, segment in enumerate(self.call.batch.segments):
            rows, size = range(segment.first_row, segment.first_row + segment.n_rows), self.tiling.queries
            blocks, started = {first: rows[first : first + size] for first in range(0, len(rows), size)}, set[int]()
            for first in range(segment.first_key, segment.length, self.tiling.keys):
                keys = range(first, min(first + self.tiling.keys, segment.length))
                seeing = [
                    q for q, tokens in blocks.items() if self._any_visible(segment, range(q, q + len(tokens)), keys)
                ]
                sizes = segment.n_rows, first - segment.first_key, min(bucket(len(keys)), self.tiling.keys)
                yield _Chunk(index, *sizes, tuple(_Block(blocks[q], q, q in started) for q in seeing))
                started.update(seeing)
            blind += [tokens for first, tokens in blocks.items() if first not in started]
        yield _Ending(tuple(blind))

    def _build(self, work: _Chunk | _Ending) -> list[Callable[[], None]]:
        self.steps, self.actions = CommandGraph(self.device.facts), []
        if isinstance(work, _Chunk):
            chunk = {"sequence": work.sequence, "skipped": work.skipped, "padded_keys": work.padded_keys}
            self._stage_keys(chunk, work.n_rows)
            for block in work.blocks:
                self._attend_block(chunk, block)
        else:
            for tokens in work.blind:
                self.merge(self.steps, self.spec, self.call, PartialResults(), carry=False, finish=False, tokens=tokens)
            if self.call.needs_last_merge(self.spec):
                self.merge(self.steps, self.spec, self.call, PartialResults(), carry=True)
        self._flush()
        return self.actions

    def _any_visible(self, segment: Segment, queries: range, keys: range) -> bool:
        origin, window = segment.position, self.spec.cache.window
        too_new = self.spec.causal and keys[0] >= segment.keys_up_to(origin + queries[-1])
        return not too_new and (window is None or keys[-1] >= segment.keys_up_to(origin + queries[0] - window))

    def _stage_keys(self, chunk: dict[str, int], n_rows: int) -> None:
        n_kv_heads, layout, padded_keys = self.spec.cache.n_kv_heads, self.spec.cache.layout, chunk["padded_keys"]
        if self.half:
            values = padded_keys * n_kv_heads * (layout.padded_k + layout.padded_v)
            self._launch("clear_peaks", 3)
            self._launch("find_peaks", (values + n_rows * self.spec.n_heads * layout.padded_k) // 16, **chunk)
        self._launch("stage_keys", padded_keys * n_kv_heads * max(layout.padded_k, layout.padded_v) // 16, **chunk)
        for name in ("k", "v") if self.widens else ():
            self._convert(name, self._shape(OnednnTiling(n_kv_heads, 1, padded_keys)))

    def _attend_block(self, chunk: dict[str, int], queries: _Block) -> None:
        (tokens, first_query, carry), padded_keys = queries, chunk["padded_keys"]
        padded = min(bucket(len(tokens)), self.tiling.queries)
        shape = self._shape(OnednnTiling(self.tiling.kv_heads, padded, padded_keys))
        n_heads = shape.n_kv_heads * shape.group
        for number, first_head in enumerate(range(0, self.spec.n_heads, n_heads)):
            block = chunk | {"first_query": first_query, "padded_queries": padded, "first_head": first_head}
            self._launch("stage_queries", n_heads * padded * shape.head_dim // 16, **block)
            if shape.head_masks or number == 0:
                self._launch("stage_mask", (n_heads if shape.head_masks else 1) * padded * padded_keys // 16, **block)
            self._call_graph(shape, number)
            results = self.memory["out"], self.memory["lse"], 1, (0, 1, padded), shape.head_dim_v, self.half
            parts = PartialResults(*results, seen=self.memory["seen"], scale=self.memory["out_scale"])
            heads = range(first_head, first_head + n_heads)
            self.merge(self.steps, self.spec, self.call, parts, carry=carry, finish=False, tokens=tokens, heads=heads)

    def _call_graph(self, shape: SdpaShape, head_group: int) -> None:
        ports = {name: self.memory[name] for name in ("q", "k", "v", "scale", "cap", "mask", "out", "lse")}
        if self.widens:
            narrow_mask = [] if shape.head_masks else ["mask"]
            for name in ("q", *narrow_mask):
                self._convert(name, shape)
            ports |= {name: self.memory[f"wide_{name}"] for name in ("q", "k", "v", "out", *narrow_mask)}
        ports |= {name: ports[name].at(head_group * shape.tensors[name].nbytes) for name in ("k", "v")}
        self._flush()
        device, scratch = self.device, (self.memory["scratch"], self.sizes["scratch"])
        self.actions.append(lambda: compiled_sdpa(device, shape).execute(ports, *scratch))
        if self.widens:
            self._convert("out", shape, widen=False)

"""Running attention through oneDNN's graph: stage a range of keys, call the graph for blocks of rows, merge."""

from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

from dequant import F16, F32, Strided, convert
from dequant.convert import convert_kernel
from graphs.attention.call import Call, call_code
from graphs.attention.merge import Parts, merge, merge_kernel
from graphs.attention.onednn_layout import Tiling, bucket, regions, sdpa_shape
from graphs.attention.spec import Plan
from graphs.cache import HeadLayout, Segment
from sycl_backend import Argument, Device, HostStep, Kernel, Place, Pointer, Recording, Replay, constants, read_cl
from sycl_backend.onednn import SdpaShape, compiled_sdpa

_PLACES = ("queries", "lse", "sinks", "bias", "slopes")


@cache
def _kernels(layout: HeadLayout, half: bool) -> dict[str, Kernel]:
    names = ("stage_keys", "stage_queries", "stage_mask", *(["clear_peaks", "find_peaks"] if half else []))
    text = constants(HALF_STAGING=half), call_code(layout), read_cl(__file__, "stage")
    return {name: Kernel(name, *text) for name in names}


def record(recording: Recording, plan: Plan, call: Call, workspace: Place) -> None:
    """How many calls there are depends on the lengths at each replay, so the host directs them."""
    facts, layout = recording.facts, plan.spec.cache.layout
    half = facts.staging_type == "f16"
    grouped = facts.family == "gpu"
    kernels = [*_kernels(layout, half).values(), merge_kernel(layout, grouped, half), merge_kernel(layout, grouped)]
    if facts.staging_type != facts.onednn_type:
        kernels += [convert_kernel(F16, F32), convert_kernel(F32, F16)]
    places = {name: getattr(call, name) for name in _PLACES} | {"out": call.out.place, "workspace": workspace}
    recording.steps.append(HostStep(plan.path, partial(_run, plan, call), places, tuple(kernels)))


def _run(plan: Plan, call: Call, device: Device, places: dict[str, Pointer]) -> None:
    call = replace(call, out=replace(call.out, place=places["out"]), **{name: places[name] for name in _PLACES})  # type: ignore[arg-type]
    _Run(device, plan, call, places["workspace"]).attend()


class _Run:
    def __init__(self, device: Device, plan: Plan, call: Call, workspace: Pointer) -> None:
        assert isinstance(plan.tiling, Tiling)
        self.device, self.spec, self.call, self.tiling = device, plan.spec, call, plan.tiling
        self.half = device.facts.staging_type == "f16"
        self.merge = partial(merge, grouped=device.facts.family == "gpu")
        self.widens = device.facts.staging_type != device.facts.onednn_type
        self.kernels = _kernels(self.spec.cache.layout, self.half)
        self.sizes = regions(self.spec, device.facts, self.tiling)
        starts = accumulate(self.sizes.values(), initial=0)
        self.memory = {name: workspace.at(start) for name, start in zip(self.sizes, starts, strict=False)}
        self.steps = Recording(device.facts)
        # A CPU's scratchpad also depends on its instruction set and threads. Smaller calls keep it inside the plan.
        while device.facts.kind == "cpu" and self.tiling.queries > 1 and not self._fits():
            self.tiling = self.tiling._replace(queries=self.tiling.queries // 2)

    def _shape(self, tiling: Tiling) -> SdpaShape:
        return sdpa_shape(self.spec, self.device.facts.onednn_type, tiling)

    def _fits(self) -> bool:
        return compiled_sdpa(self.device, self._shape(self.tiling)).scratch_bytes <= self.sizes["scratch"]

    def _launch(self, name: str, tasks: int, **given: Argument) -> None:
        known = self.memory | self.call.arguments(self.spec) | given
        kernel = self.kernels[name]
        self.steps.launch(kernel, tasks, 256, False, **{p.name: known[p.name] for p in kernel.parameters})

    def _flush(self) -> None:
        Replay(self.device, self.steps).run()
        self.steps = Recording(self.device.facts)

    def _convert(self, name: str, shape: SdpaShape, widen: bool = True) -> None:
        narrow, wide = Strided(self.memory[name], F16, 0, 0), Strided(self.memory[f"wide_{name}"], F32, 0, 0)
        convert(self.steps, *((narrow, wide) if widen else (wide, narrow)), (1, 1, shape.tensors[name].nbytes // 4))

    def attend(self) -> None:
        for index, segment in enumerate(self.call.batch.segments):
            started: set[int] = set()
            for first in range(segment.first_key, segment.length, self.tiling.keys):
                keys = range(first, min(first + self.tiling.keys, segment.length))
                padded_keys = min(bucket(len(keys)), self.tiling.keys)
                self._stage_keys(index, segment, keys, padded_keys)
                for query in range(0, segment.n_rows, self.tiling.queries):
                    queries = range(query, min(query + self.tiling.queries, segment.n_rows))
                    if self._any_visible(segment, queries, keys):
                        self._attend_block(index, segment, queries, keys, padded_keys, carry=query in started)
                        started.add(query)
            for query in set(range(0, segment.n_rows, self.tiling.queries)) - started:  # their keys are all elsewhere
                rows = range(
                    segment.first_row + query, segment.first_row + min(query + self.tiling.queries, segment.n_rows)
                )
                self.merge(self.steps, self.spec, self.call, Parts(), carry=False, finish=False, tokens=rows)
        if self.spec.sinks or self.spec.cache.layout.rotation_v:
            self.merge(self.steps, self.spec, self.call, Parts(), carry=True)
        self._flush()

    def _any_visible(self, segment: Segment, queries: range, keys: range) -> bool:
        origin, window = segment.position, self.spec.cache.window
        too_new = self.spec.causal and keys[0] >= segment.keys_up_to(origin + queries[-1])
        return not too_new and (window is None or keys[-1] >= segment.keys_up_to(origin + queries[0] - window))

    def _stage_keys(self, index: int, segment: Segment, keys: range, padded_keys: int) -> None:
        n_kv_heads, layout = self.spec.cache.n_kv_heads, self.spec.cache.layout
        chunk = {"sequence": index, "first_key": keys.start, "n_keys": len(keys)}
        if self.half:
            values = len(keys) * n_kv_heads * (layout.padded_k + layout.padded_v)
            self._launch("clear_peaks", 3)
            self._launch("find_peaks", (values + segment.n_rows * self.spec.n_heads * layout.padded_k) // 16, **chunk)
        pieces = max(layout.padded_k, layout.padded_v) // 16
        self._launch("stage_keys", padded_keys * n_kv_heads * pieces, padded_keys=padded_keys, **chunk)
        for name in ("k", "v") if self.widens else ():
            self._convert(name, self._shape(Tiling(n_kv_heads, 1, padded_keys)))

    def _attend_block(
        self, index: int, segment: Segment, queries: range, keys: range, padded_keys: int, carry: bool
    ) -> None:
        padded = min(bucket(len(queries)), self.tiling.queries)
        shape = self._shape(Tiling(self.tiling.kv_heads, padded, padded_keys))
        n_heads = shape.n_kv_heads * shape.group
        tokens = range(segment.first_row + queries.start, segment.first_row + queries.stop)
        for number, first_head in enumerate(range(0, self.spec.n_heads, n_heads)):
            block = {"sequence": index, "first_key": keys.start, "n_keys": len(keys), "padded_keys": padded_keys}
            block |= {"first_query": queries.start, "padded_queries": padded, "first_head": first_head}
            self._launch("stage_queries", n_heads * padded * shape.head_dim // 16, **block)
            if shape.head_masks or number == 0:
                self._launch("stage_mask", (n_heads if shape.head_masks else 1) * padded * padded_keys // 16, **block)
            self._call_graph(shape, number)
            results = self.memory["out"], self.memory["lse"], 1, (0, 1, padded), shape.head_dim_v, self.half
            parts = Parts(*results, seen=self.memory["seen"], scale=self.memory["out_scale"])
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
        compiled_sdpa(self.device, shape).execute(ports, self.memory["scratch"], self.sizes["scratch"])
        if self.widens:
            self._convert("out", shape, widen=False)

"""The buffers that an image encoder needs on a device, computed without allocating them."""

from collections.abc import Iterator
from dataclasses import replace

from graphs.attention import WORKSPACE, AttentionSpec, Plan, Policy, max_workspace_bytes, plan
from graphs.matmul.multiply import MatmulCase, variants_by_scratch
from graphs.matmul.problem import MIN_PREFILL_TOKENS
from graphs.tuning import Benchmark, MatmulBenchmark, attention_benchmarks
from sycl_backend import Arena, Buffer, CommandGraph, DeviceFacts, footprint, round_up
from sycl_backend.packing import PACKED, packed
from syclama.runtime.encoder.buffers import TileBuffers
from syclama.runtime.encoder.forward import TileStep
from syclama.vision import ImageEncoder

_ROOM_FOR_GAPS = 6  # Other sizes and kernels may pack less tightly, so scratch gets one part in this many more.
_SIZES_PER_OCTAVE = 16  # Tiles are padded to one of this many sizes between two powers of two, to share graphs.


class EncoderPlan:
    """The memory and the kernels for any tile that `encoder.lay_out` makes with `max_tokens`."""

    def __init__(
        self, encoder: ImageEncoder, facts: DeviceFacts, max_tokens: int | None = None, policy: Policy | None = None
    ) -> None:
        """`policy` steers the choice of an attention path, as it does for the language model."""
        self.encoder = encoder
        self.facts = facts
        self.max_tokens = max_tokens
        self.max_tile_tokens = encoder.max_tile_tokens(max_tokens)
        self.buffers = TileBuffers(encoder, facts, self.max_tile_tokens)
        self.policy = policy or Policy.parse("auto", Policy.budget >> 20)
        spec = self.attention_spec(self.max_tile_tokens)
        self._attention_bytes = max_workspace_bytes(spec, facts, self.policy) if spec else 0

        samples = [self.graph(n_tokens) for n_tokens in (self.max_tile_tokens, *self._small_sizes())]
        operations = dict.fromkeys(operation for sample in samples for operation in sample.tunable_ops)
        self.matmuls = [each for each in operations if isinstance(each, MatmulCase)]
        # If the tuner has a choice, its results so far do not count, so that they cannot change the plan's size.
        if others := [self.graph(self.max_tile_tokens, other) for other in self._other_tuning_results()]:
            samples[:1] = others
        # Attention's workspace has a slot of its own, for the same reason.
        nbytes = max(packed(sample, kept_apart=[WORKSPACE]).scratch_sizes()[PACKED, 0] for sample in samples)
        self.arena = Arena({(PACKED, 0): nbytes + nbytes // _ROOM_FOR_GAPS, (WORKSPACE, 0): self._attention_bytes})

    def with_facts(self, facts: DeviceFacts) -> "EncoderPlan":
        """Plan again for other results of tuning. That needs no more memory."""
        return self if facts == self.facts else EncoderPlan(self.encoder, facts, self.max_tokens, self.policy)

    @property
    def _min_tile_tokens(self) -> int:
        """A kind whose tiles all have one size keeps that size under any limit."""
        return self.encoder.max_tile_tokens(1)

    def _small_sizes(self) -> list[int]:
        """Return the sizes at which matmuls of patches or of tokens take other kernels than the largest tile's."""
        largest_small_batch = MIN_PREFILL_TOKENS - 1
        sizes = {1, max(1, largest_small_batch // self.encoder.merge**2), largest_small_batch}
        return [size for size in sorted(sizes) if self._min_tile_tokens <= size < self.max_tile_tokens]

    @property
    def sample_sizes(self) -> list[int]:
        """Sizes of tile that between them launch every kernel, from the largest down."""
        halves = {self.max_tile_tokens >> shift for shift in range(self.max_tile_tokens.bit_length())}
        sizes = {self.padded(size) for size in (*halves, *self._small_sizes()) if size >= self._min_tile_tokens}
        return sorted(sizes, reverse=True)

    @property
    def benchmarks(self) -> list[Benchmark]:
        """Every operation for which the tuner chooses a kernel."""
        n_patches = self.max_tile_tokens * self.encoder.merge**2
        benchmarks: list[Benchmark] = [MatmulBenchmark(case, n_patches) for case in self.matmuls]
        if spec := self.attention_spec(self.max_tile_tokens):
            benchmarks += attention_benchmarks(spec, self.facts, self.policy, smaller_too=True)
        return list(dict.fromkeys(benchmarks))

    def _other_tuning_results(self) -> Iterator[DeviceFacts]:
        """Yield facts in which each variant of each matmul wins once, so that memory does not depend on tuning."""
        facts = self.facts.with_overrides(matmul=None).with_tuning(rejected=frozenset())
        if facts.hardware.kind != "gpu" and not self.facts.overrides.matmul and not facts.tuning.fastest:
            return
        candidates = [(case.tuning_key, variants_by_scratch(facts, case)) for case in self.matmuls if case.is_prefill]
        for index in range(max((len(variants) for _, variants in candidates), default=0)):
            winners = frozenset((key, variants[index]) for key, variants in candidates if index < len(variants))
            yield facts.with_tuning(fastest=winners)

    def padded(self, n_tokens: int) -> int:
        """Return the size of the graph that serves a tile of `n_tokens`."""
        step = max(1, (1 << (n_tokens.bit_length() - 1)) // _SIZES_PER_OCTAVE)
        return min(round_up(n_tokens, step), self.max_tile_tokens)

    def attention_spec(self, n_tokens: int) -> AttentionSpec | None:
        attention = self.encoder.attention
        if not attention or not self.buffers.pool:
            return None
        n_patches = n_tokens * self.encoder.merge**2
        return AttentionSpec(
            self.buffers.pool.shape,
            attention.n_heads,
            n_queries=n_patches,
            n_keys=n_patches,
            n_rows=n_patches,
            causal=False,
            scale=attention.scale,
            int16=True,
        )

    def attention_plan(self, n_tokens: int) -> Plan | None:
        spec = self.attention_spec(n_tokens)
        if not spec:
            return None
        chosen = plan(spec, self.facts, self.policy)
        if chosen.workspace_bytes > self._attention_bytes:
            return plan(spec, self.facts, replace(self.policy, budget=self._attention_bytes))
        return chosen

    def graph(self, n_tokens: int, facts: DeviceFacts | None = None) -> CommandGraph:
        """Build the graph for tiles that are padded to `n_tokens`."""
        return TileStep(
            self.encoder, self.buffers, facts or self.facts, n_tokens, self.attention_plan(n_tokens)
        ).record()

    def packed_graph(self, n_tokens: int) -> CommandGraph:
        """Build the same graph in the form that fits `arena`."""
        return packed(self.graph(n_tokens), kept_apart=[WORKSPACE])

    @property
    def workspace_buffers(self) -> list[Buffer]:
        return self.buffers.all + self.arena.buffers

    @property
    def workspace_bytes(self) -> int:
        return footprint(self.workspace_buffers)

    @property
    def weights_bytes(self) -> int:
        return self.encoder.weights.nbytes

    @property
    def nbytes(self) -> int:
        return self.weights_bytes + self.workspace_bytes

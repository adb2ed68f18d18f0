"""The interface between an architecture and the runtime.

The runtime records a forward pass as follows, where `x` is the residual stream, [tokens, residual_width]:

    x = first_layer_input(embeddings[tokens] * embedding_factor)
    for layer in layers:
        mixed = mix(layer, x)       # attention, or a recurrent layer
        finish(layer, x, mixed)     # the output projection and the feed-forward network
    logits(x)

A layer has two halves because only `mix` needs every token. After the last layer that writes to a cache, the runtime
drops the tokens whose logits nobody asked for.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from graphs.matmul import Matrix
from graphs.recurrent import DeltaShape, DeltaWeights
from graphs.rope import Rope
from graphs.rows import Rows
from sycl_backend import Device, Place
from syclama.layers.hparams import Hyperparameters
from syclama.layers.norm import RMSNorm
from syclama.layers.step import Experts, FeedForwardBlock, IndexerNorms, NgramWeights, Step
from syclama.weights import Projection, Weights
from syclama.weights.streamed import StreamedWeights


@dataclass(frozen=True)
class IndexerShape:
    """The sizes of the indexer that chooses what each query attends to. See `indexer.py`."""

    n_heads: int
    head_dim: int
    rope_dims: int
    block_size: int
    n_blocks: int
    """A query chooses this many finished blocks."""

    @property
    def n_positions(self) -> int:
        return self.n_blocks * self.block_size

    @property
    def max_dense_length(self) -> int:
        """In a sequence of up to this length every query chooses everything, since it also sees the open block."""
        return self.n_positions + self.block_size - 1


@dataclass(frozen=True)
class AttentionState:
    """The shape of one layer's attention on this device. The runtime allocates the layer's KV cache from it."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    head_dim_v: int
    window: int | None = None
    """The length of the sliding window. None means full attention."""
    scale: float | None = None
    """The factor on the scores. None means 1 / sqrt(head_dim)."""
    softcap: float = 0.0
    sinks: bool = False
    kv_source_layer: int | None = None
    """The layer whose cache this one reads, if it has none. It then runs only for tokens whose outputs are needed."""
    latent: bool = False
    """Whether V is the first `head_dim_v` values of K, as in multi-head latent attention."""
    causal: bool = True
    """If this is False, a sequence must come in one batch, and nothing of it stays in the cache."""
    two_way_spans: bool = False
    """Whether the tokens of a span that `is_two_way` see its later ones too. Layers with one `window` must agree."""
    indexer: IndexerShape | None = None
    """If this is set, a query sees only the blocks of positions that the layer's indexer chooses."""


@dataclass(frozen=True)
class MixerOutput(Rows):
    """What `mix` returns if `finish` also needs some `gates` of each token. The runtime drops the same rows of both."""

    gates: Rows

    @classmethod
    def of(cls, rows: Rows, gates: Rows) -> "MixerOutput":
        return cls(rows.place, rows.count, rows.width, rows.stride, gates)

    @property
    def rows(self) -> Rows:
        return Rows(self.place, self.count, self.width, self.stride)


# A layer keeps a KV cache, a recurrent state of fixed size, or nothing.
DeclaredState = AttentionState | DeltaShape | None
# These are the values of GGUF's `pooling_type`.
POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}


class Network(ABC):
    """An architecture. Its constructor declares its weights and sets these attributes. It never names a kernel."""

    n_vocab: int
    n_embd: int
    n_streams = 1
    """The residual has this many streams of n_embd values. If there are several, a draft head is given them all."""
    n_ctx_train: int
    states: list[DeclaredState]
    """What each layer keeps between steps."""
    embeddings: Matrix
    embedding_factor = 1.0
    output_norm: RMSNorm
    output: Projection
    """The output layer, of a model that generates."""
    suppressed_tokens: list[int]
    """These tokens are never generated. One example is the placeholder for an image."""
    n_scores = 0
    """The number of scores that a reranker gives in place of logits. It is 0 for any other model."""
    is_encoder = False
    target: "Network | None" = None
    """If this is a draft head, the model whose hidden states it drafts from."""
    uses_target_cache = False
    """Whether this draft head reads its target's KV cache and has none of its own."""
    long_rope_after: int | None = None
    """A context longer than this uses other RoPE frequencies, as in Phi 3."""
    per_layer_input_width = 0
    """The number of values that `per_layer_input` gives for each token, over all layers."""
    n_deepstack_layers = 0
    """After each of this many first layers, a span adds another n_embd of its values to the residual stream."""
    host: "Network | None" = None
    """If the CPU runs some of a GPU's layers or experts, this is the same model as declared for the CPU."""
    earlier_cards: "tuple[Network, ...]" = ()
    """If cards divide the layers, this is the last card's part, and these are the others', in their layers' order."""
    card: Device | None = None
    """For one of the `earlier_cards`, its open device. A card that is only planned for has none."""
    streamed: StreamedWeights | None = None
    """On a card, the weights in host memory that large batches bring to it."""
    is_streamed_from = False
    """Whether this is the CPU's part, and a card streams weights from it."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.architecture = weights.file.require("general.architecture", str)
        self.hparams = Hyperparameters(weights, self.architecture)
        # Each MoE layer registers its routed experts here, under its index.
        self.experts: dict[int, Experts] = {}
        # Each attention layer registers its RoPE likewise.
        self.ropes: dict[int, Rope | None] = {}
        # With these too, the CPU can run just the attention or the recurrent step of a layer that a card streams.
        self.sinks: dict[int, Place | None] = {}
        self.indexer_norms: dict[int, IndexerNorms] = {}
        self.scan_weights: dict[int, DeltaWeights] = {}
        # A recurrent layer may have n-gram embeddings, whose history is kept with its state.
        self.ngrams: dict[int, NgramWeights] = {}
        self.feed_forwards: list[FeedForwardBlock] = []

    def add_feed_forward(self, block: FeedForwardBlock) -> int:
        """Register a block that the CPU may run for a card, and return its number."""
        self.feed_forwards.append(block)
        return len(self.feed_forwards) - 1

    @property
    def per_device(self) -> "list[Network]":
        """The parts of the model in the order in which their layers run: the CPU's, the earlier cards', and this."""
        return [part for part in (self.host, *self.earlier_cards, self) if part]

    @cached_property
    def layers(self) -> Sequence[int]:
        """The indices of the layers that a forward pass runs."""
        return range(len(self.states))

    @property
    def generates(self) -> bool:
        """Whether the model predicts tokens, which an encoder or a reranker does not."""
        return not self.is_encoder and not self.n_scores

    @property
    def n_logits(self) -> int:
        """The width of the output layer."""
        return self.n_vocab if self.generates else self.n_scores

    @property
    def residual_width(self) -> int:
        return self.n_streams * self.n_embd

    @property
    def span_width(self) -> int:
        """The number of values in each row of a span: its embedding, and then one for each deepstack layer."""
        return self.n_embd * (1 + self.n_deepstack_layers)

    @property
    def uses_mrope(self) -> bool:
        """Whether RoPE sees the row and the column of an image's tokens. Positions then follow `mrope_positions`."""
        return any(rope and rope.sections for rope in self.ropes.values())

    @property
    def pooling(self) -> str | None:
        return POOLINGS.get(self.hparams.size_or_zero("pooling_type"))

    @cached_property
    def last_stateful_layer(self) -> int:
        """The index of the last layer that writes a KV cache or a recurrent state, or -1 if none does."""
        last = -1
        for layer, state in enumerate(self.states):
            only_reads = isinstance(state, AttentionState) and state.kv_source_layer is not None
            if state and not only_reads:
                last = layer
        return last

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        """Turn the token embeddings into the first layer's input."""
        return x

    def tap(self, step: Step, x: Rows) -> Rows:
        """Return what a block drafter reads of a layer's input `x`, [tokens, n_embd]. Of several streams, the mean."""
        return step.mix_streams(x, self.n_streams) if self.n_streams > 1 else x

    def per_layer_input(self, step: Step, x: Rows) -> Rows | None:
        """Return extra input for `finish`, [tokens, per_layer_input_width]. Only Gemma 4 has any."""
        return None

    @abstractmethod
    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        """Record the half of a layer that mixes information between tokens, up to its output projection."""

    @abstractmethod
    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, per_layer_input: Rows | None) -> None:
        """Record the half of a layer that treats each token separately. It updates `x` in place."""

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        """Write the final hidden states to `out`, which may be `x`, the last layer's output."""
        step.norm(x, self.output_norm, out=out)

    @abstractmethod
    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        """Write the logits, [tokens, n_logits], to `out`. `x` is the last layer's output.

        A drafter may ask only for some `tokens`. The logits of the others are then undefined.
        """

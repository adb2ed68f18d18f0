"""What an architecture provides, and the state that its layers declare."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from graphs.matmul import Matrix
from graphs.norm import Norm
from graphs.recurrent import DeltaShape
from graphs.rows import Rows
from graphs.rowwise import LazyRows, rms_norm
from syclama.layers.step import Experts, Step
from syclama.weights import Weights


@dataclass(frozen=True)
class AttentionState:
    """A layer's attention, and the cache that the context allocates for it."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    head_dim_v: int
    window: int | None = None
    scale: float | None = None
    softcap: float = 0.0
    sinks: bool = False
    kv_source_layer: int | None = (
        None  # the layer whose cache it reads, if it has none. It then runs for wanted rows alone
    )
    latent: bool = False  # V is the start of K
    causal: bool = True  # if not, a sequence must come in one batch, and nothing of it is kept


DeclaredState = AttentionState | DeltaShape | None
POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}  # by `pooling_type`


class Network(ABC):
    """An architecture. Its `__init__` declares its weights and sets these attributes. It never names a kernel."""

    n_vocab: int
    n_embd: int
    n_ctx_train: int
    states: list[DeclaredState]
    embeddings: Matrix
    embedding_factor = 1.0
    output_norm: Norm
    n_scores = 0  # of a reranker, which has these in place of logits
    is_encoder = False
    target: "Network | None" = None  # the model that a draft head guesses for, from its hidden states
    uses_target_cache = False  # a draft head that reads that model's caches, and has none
    long_rope_after: int | None = None  # a longer context turns its keys at other frequencies
    per_layer_input_width = 0  # of `per_layer_input`
    host: "Network | None" = None  # the same model, as the CPU holds its part of it
    suppressed_tokens: list[int]  # tokens that are never generated, such as those that stand for an image

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.experts: dict[int, Experts] = {}  # by layer
        self.architecture = weights.file.require("general.architecture", str)

    def size(self, key: str, default: int | None = None) -> int:
        """A positive number from the architecture's metadata."""
        file, key = self.weights.file, f"{self.architecture}.{key}"
        value = file.require(key, int) if default is None else file.get(key, int, default)
        if not 0 < value < 1 << 31:
            raise self.weights.fault(f"{key} is {value}, and must be a positive 32-bit number")
        return value

    def count(self, key: str) -> int:
        """Like `size`, but it may be 0, as it is when it is missing."""
        return self.weights.file.get(f"{self.architecture}.{key}", int, 0) and self.size(key)

    def each_layer(self, key: str, n_layers: int) -> list[int] | None:
        """The numbers or flags under `key`, if it is an array."""
        file, key = self.weights.file, f"{self.architecture}.{key}"
        if isinstance(file.metadata.get(key, 0), int | float | str):
            return None
        values = file.require(key, list)
        if len(values) < n_layers or not all(isinstance(value, int) and 0 <= value < 1 << 31 for value in values):
            raise self.weights.fault(f"{key} should hold a whole number for each of the {n_layers} layers")
        return values[:n_layers]

    def real(self, key: str, default: float | None = None) -> float:
        file, key = self.weights.file, f"{self.architecture}.{key}"
        value = file.require(key, float) if default is None else file.get(key, float, default)
        if not 0 <= value < 3e38:
            raise self.weights.fault(f"{key} is {value}, and must be finite and not negative")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.weights.file.get(f"{self.architecture}.{key}", bool, default)

    @property
    def layers(self) -> range:
        return range(len(self.states))

    @property
    def generates(self) -> bool:
        return not self.is_encoder and not self.n_scores

    @property
    def n_logits(self) -> int:
        return self.n_vocab if self.generates else self.n_scores

    @property
    def pooling(self) -> str | None:
        return POOLINGS.get(self.count("pooling_type"))

    @cached_property
    def last_stateful_layer(self) -> int:
        """The last with a state of its own, or -1."""
        keeping = (
            i
            for i, s in enumerate(self.states)
            if s and (not isinstance(s, AttentionState) or s.kv_source_layer is None)
        )
        return max(keeping, default=-1)

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        """The first layer's input, from the embeddings."""
        return x

    def per_layer_input(self, step: Step, x: Rows) -> Rows | None:
        """Rows that `finish` needs for each token, from its embedding."""
        return None

    @abstractmethod
    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        """The part of a layer in which tokens meet."""

    @abstractmethod
    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, side: Rows | None) -> None:
        """The rest of it, in which each token is on its own. It changes `x`."""

    def final_norm(self, x: Rows) -> LazyRows:
        assert self.output_norm.weight
        return rms_norm(x, self.output_norm.weight, self.output_norm.epsilon)

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        """From the last layer's result, which `out` may be."""
        step.norm_gate_add(x, self.output_norm, out=out)

    @abstractmethod
    def logits(self, step: Step, x: Rows, out: Rows) -> None:
        """From the last layer's result."""

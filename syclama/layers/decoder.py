"""What every architecture here has: embeddings, a stack of residual blocks, and an output layer."""

from abc import abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Protocol

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows, rms_norm
from sycl_backend import Buffer
from syclama.layers.network import DeclaredState, Network
from syclama.layers.step import Step
from syclama.weights import Extent, Parts, Projection, Weights


class Mixer(Protocol):
    """The part of a block in which tokens meet. `out` projects its result."""

    out: Projection

    @property
    def state(self) -> DeclaredState: ...
    def __call__(self, step: Step, x: LazyRows) -> Rows: ...


class FeedForwardPart(Protocol):
    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        """The result, added `onto` those rows if there are any."""


class Layer(Protocol):
    @property
    def state(self) -> DeclaredState: ...
    def mix(self, step: Step, x: Rows) -> Rows: ...
    def finish(self, step: Step, x: Rows, mixed: Rows) -> None: ...


@dataclass
class MixerLayer:
    """x += mixer(norm(x))."""

    mixer_norm: Buffer
    mixer: Mixer
    epsilon: float

    @property
    def state(self) -> DeclaredState:
        return self.mixer.state

    def mix(self, step: Step, x: Rows) -> Rows:
        return self.mixer(step, rms_norm(x, self.mixer_norm, self.epsilon))

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        """All that follows the mixer, in which each token is on its own."""
        step.project(mixed, self.mixer.out, onto=x)


@dataclass
class Block(MixerLayer):
    """And then x += feed(norm(x))."""

    feed_norm: Buffer
    feed: FeedForwardPart

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        super().finish(step, x, mixed)
        self.feed(step, rms_norm(x, self.feed_norm, self.epsilon), onto=x)


class Decoder(Network):
    logit_cap = 0.0
    epsilon_keys: tuple[str, ...] = ("layer_norm_rms_epsilon",)
    gate_is_in_up = False  # as its first half
    may_have_head = False  # a block after the last one, which guesses the token after the next

    def __init__(self, weights: Weights, target: Network | None = None) -> None:
        """For the head of a `target` model, no block is declared yet."""
        super().__init__(weights)
        self.n_embd, self.n_ctx_train = self.size("embedding_length"), self.size("context_length")
        keys = [f"attention.{key}" for key in self.epsilon_keys]
        self.epsilon = self.real(
            next((k for k in keys if f"{self.architecture}.{k}" in weights.file.metadata), keys[0])
        )
        self.n_vocab = target.n_vocab if target else weights.tensor("token_embd.weight").shape[0]
        named = weights.file.get("tokenizer.ggml.suppress_tokens", list, [])
        self.suppressed_tokens = [token for token in named if isinstance(token, int) and 0 <= token < self.n_vocab]
        self.target = target
        self.n_layers = self.count_layers()
        self.prepare()
        if not target:
            self.embeddings = weights.table("token_embd", self.n_vocab, self.n_embd)
            self.declare_blocks()
            self.declare_output()

    def declare_blocks(self) -> None:
        self.blocks = [self.block(index) for index in range(self.n_layers)]
        self.states = [block.state for block in self.blocks]

    def declare_output(self) -> None:
        weights = self.weights
        self.output_norm = Norm(weights.vector("output_norm.weight", self.n_embd), self.epsilon)
        if "cls.output.weight" in weights:
            weights.ignore("output.weight")
            self.n_scores = prod(weights.tensor("cls.output.weight").shape[:-1])
            self.output = weights.projection("", self.n_embd, {"cls.output": self.n_scores})
        elif "output.weight" in weights:
            self.output = weights.projection("", self.n_embd, {"output": self.n_vocab})
        else:
            self.output = weights.tied(self.embeddings)

    def count_layers(self) -> int:
        """Without the last blocks, if they only guess further tokens."""
        n_blocks, n_guessing = self.size("block_count"), self.count("nextn_predict_layers")
        if n_guessing >= n_blocks or n_guessing > len(self.weights.file.tensors):
            raise self.weights.fault(f"{n_guessing} of its {n_blocks} blocks only predict further tokens")
        n_layers = n_blocks - n_guessing
        if self.target and (n_layers, self.n_embd) != (len(self.target.states), self.target.n_embd):
            raise self.weights.fault(f"this head is for another model than {self.target.weights.file.path.name}")
        if not self.target:
            self.weights.ignore(*(f"blk.{index}." for index in range(n_layers, n_blocks)))
            for index in range(n_layers):
                self.weights.tensor(f"blk.{index}.attn_norm.weight")
        return n_layers

    @abstractmethod
    def prepare(self) -> None:
        """Read what the blocks share."""

    @abstractmethod
    def block(self, index: int) -> Layer: ...

    def layer_size(self, key: str, index: int, default: int | None = None) -> int:
        """A size that may differ between layers."""
        if (sizes := self.each_layer(key, self.n_layers)) is None:
            return self.size(key, default)
        if not (size := sizes[min(index, self.n_layers - 1)]):  # a draft head's block is like the last
            raise self.weights.fault(f"{self.architecture}.{key} is 0 for layer {index}")
        return size

    def window(self, index: int, period: int) -> int | None:
        """Unless the file says otherwise, every `period`-th layer sees all positions."""
        flags = self.each_layer("attention.sliding_window_pattern", self.n_layers)
        windowed = flags[index] if flags else (index + 1) % self.size("attention.sliding_window_pattern", period)
        return self.count("attention.sliding_window") or None if windowed else None

    def vector(self, index: int, name: str, size: Extent | None = None) -> Buffer:
        return self.weights.vector(f"blk.{index}.{name}.weight", size or self.n_embd)

    def norm(self, index: int, name: str, size: int | None = None) -> Norm:
        return Norm(self.vector(index, name, size), self.epsilon)

    def projection(self, index: int, columns: Extent, n_experts: int = 0, /, **rows: Parts) -> Projection:
        return self.weights.projection(f"blk.{index}.", columns, rows, n_experts)

    def plain_block(self, index: int, mixer: Mixer, feed: FeedForwardPart, feed_norm: str = "ffn_norm") -> Block:
        return Block(self.vector(index, "attn_norm"), mixer, self.epsilon, self.vector(index, feed_norm), feed)

    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        return self.blocks[layer].mix(step, x)

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, side: Rows | None) -> None:
        self.blocks[layer].finish(step, x, mixed)

    def logits(self, step: Step, x: Rows, out: Rows) -> None:
        step.matmul(self.final_norm(x), self.output, out)
        if self.logit_cap:
            step.softcap(out, self.logit_cap)

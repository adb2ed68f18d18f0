"""BERT, as an encoder for embeddings or with a classifier that reranks: every token sees all, and norms follow sums.

A token of the second text of a pair has a position that is `n_ctx_train` higher.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from graphs.norm import Norm
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from syclama.layers import Attention, Decoder, FeedForward
from syclama.layers.decoder import Layer
from syclama.layers.network import DeclaredState
from syclama.layers.step import Step
from syclama.weights.derived import Derived, dequantized


@dataclass
class EncoderBlock:
    attention: Attention
    after_attention: Norm
    feed: FeedForward
    after_feed: Norm

    @property
    def state(self) -> DeclaredState:
        return self.attention.state

    def mix(self, step: Step, x: Rows) -> Rows:
        return self.attention(step, LazyRows(x))

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        step.norm_gate_add(step.project(mixed, self.attention.out, onto=x), self.after_attention, out=x)
        step.norm_gate_add(self.feed(step, LazyRows(x), onto=x), self.after_feed, out=x)


class Bert(Decoder):
    is_encoder = True
    epsilon_keys = ("layer_norm_epsilon",)

    def count_layers(self) -> int:
        self.weights.tensor(f"blk.{self.size('block_count') - 1}.attn_output.weight")
        return self.size("block_count")

    def _layer_norm(self, name: str) -> Norm:
        weight, bias = (self.weights.vector(f"{name}.{part}", self.n_embd) for part in ("weight", "bias"))
        return Norm(weight, self.epsilon, bias)

    def prepare(self) -> None:
        weights, width = self.weights, self.n_embd
        places = weights.tensor("position_embd.weight", (self.n_ctx_train, width))
        n_types = prod(weights.tensor("token_types.weight").shape[:-1]) if "token_types.weight" in weights else 0
        types = weights.tensor("token_types.weight", (n_types, width)) if n_types else None

        def sums() -> np.ndarray:
            rows = dequantized(types).reshape(-1, width) if types else np.zeros((1, width))
            return rows[[0, min(1, len(rows) - 1)], None] + dequantized(places)

        shape = 2 * self.n_ctx_train, width
        self._places = weights.table_of(Derived(places, shape, sums), *shape)
        self._input_norm = self._layer_norm("token_embd_norm")

    def block(self, index: int) -> Layer:
        norms = [self._layer_norm(f"blk.{index}.{name}_output_norm") for name in ("attn", "layer")]
        return EncoderBlock(
            Attention(self, index, None, causal=False), norms[0], FeedForward(self, index, RowFunction.GELU), norms[1]
        )

    def declare_output(self) -> None:
        self._classifier, size = {}, self.n_embd
        for name in filter(lambda name: f"{name}.weight" in self.weights, ("cls", "cls.output")):
            self.n_scores = prod(self.weights.tensor(f"{name}.weight").shape[:-1])
            self._classifier[name], size = self.weights.projection("", size, {name: self.n_scores}), self.n_scores

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        step.norm_gate_add(step.get_rows(self._places, by_position=True), base=x, out=x)
        return step.norm_gate_add(x, self._input_norm, out=x)

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        """The last layer ends in its norm."""

    def logits(self, step: Step, x: Rows, out: Rows) -> None:
        for number, (name, projection) in enumerate(self._classifier.items(), 1):
            (x,) = step.matmul(x, projection, out if number == len(self._classifier) else None)
            if name == "cls":
                step.softcap(x, 1.0)  # which is tanh

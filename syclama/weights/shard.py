"""Decides which part of a model one device holds, when the model is spread over several ranks or a GPU and the CPU."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from sycl_backend import Error, ceil_div
from syclama.weights.selection import Selection

_LAYER_PREFIX = re.compile(r"blk\.(\d+)\.")


class Indivisible(Error):
    """The model cannot be split among this many ranks."""


@lru_cache(maxsize=4096)
def layer_of(tensor_name: str) -> int | None:
    """Return the index of the layer that a tensor belongs to, if any."""
    match = _LAYER_PREFIX.match(tensor_name)
    return int(match[1]) if match else None


def belongs_to_experts(tensor_name: str) -> bool:
    """`exp_probs_b` is the router's bias. It goes with the routed experts, whose device chooses among them."""
    return "_exps." in tensor_name or "exp_probs_b" in tensor_name


@dataclass(frozen=True)
class Offload:
    """The part of a model that lives in host memory and not on the GPU. It is false if there is none."""

    n_layers: int = 0
    """The CPU has this many of the first layers, with their caches. If there are any, it holds the embeddings too."""
    tensors: frozenset[str] = frozenset()
    """The CPU holds these tensors of the other layers. Each of `Weights.tensor_groups` is here whole or not at all."""

    def __bool__(self) -> bool:
        return bool(self.n_layers or self.tensors)

    def __repr__(self) -> str:
        # A set's order differs between processes, and the first-run check's record is found by this text.
        return f"Offload({self.n_layers}, {sorted(self.tensors)})"

    def serves_a_card(self, tensor_name: str) -> bool:
        """Return whether the CPU holds a tensor for a part of the model that a card runs."""
        if tensor_name not in self.tensors:
            return False
        layer = layer_of(tensor_name)
        return layer is None or layer >= self.n_layers

    @cached_property
    def expert_layers(self) -> frozenset[int]:
        """The layers that run on the GPU, but whose routed experts the CPU holds."""
        layers = (layer_of(name) for name in self.tensors if belongs_to_experts(name))
        return frozenset(layer for layer in layers if layer is not None and layer >= self.n_layers)


@dataclass(frozen=True)
class Shard:
    """One device's part of a model. The default is the whole model."""

    split: Literal["none", "tensor", "context"] = "none"
    """With "tensor", ranks split the heads and the feed-forward columns. With "context", they split the KV cache."""
    rank: int = 0
    size: int = 1
    """The number of ranks."""
    offload: Offload = Offload()
    is_host: bool = False
    """Whether this is the CPU's side of `offload`, and not the GPU's."""
    first_layer: int = 0
    """If cards divide the layers, this card's begin here."""
    end_layer: int | None = None
    """The next card's layers begin here. It is None on the last card."""

    @property
    def is_last(self) -> bool:
        """Whether this device runs the last layer. Any other sends the residual stream on to the next device."""
        return not self.is_host and self.end_layer is None

    @property
    def gives_logits(self) -> bool:
        """Whether the logits end up on this device, wherever the output layer's matrix is."""
        return self.rank == 0 and self.is_last

    @property
    def period(self) -> int:
        """This rank caches one position in every `period`. It is 1 unless the ranks split the context."""
        return self.size if self.split == "context" else 1

    def runs_layer(self, layer: int) -> bool:
        is_offloaded = layer < self.offload.n_layers
        if is_offloaded or self.is_host:
            return is_offloaded and self.is_host
        return self.first_layer <= layer and (self.end_layer is None or layer < self.end_layer)

    def runs_streamed(self, layer: int) -> bool:
        """Return whether this device runs a layer in a streamed batch. The first card then takes over the CPU's."""
        return not self.is_host and self.runs_layer(max(layer, self.offload.n_layers))

    def offloads_experts(self, layer: int) -> bool:
        """Return whether the CPU runs this layer's experts while the GPU runs the rest of the layer."""
        return layer in self.offload.expert_layers

    def leaves_to_host(self, tensor_name: str) -> bool:
        """Return whether this is a card, which needs the CPU's help to use a tensor."""
        return not self.is_host and self.offload.serves_a_card(tensor_name)

    def holds(self, tensor_name: str) -> bool:
        """Return whether this device loads a tensor, in whole or in part."""
        if tensor_name in self.offload.tensors:
            return self.is_host
        layer = layer_of(tensor_name)
        if layer is not None:
            return self.runs_layer(layer)
        if tensor_name.startswith(("output", "cls")):
            return self.gives_logits
        # What remains are the embeddings, which go with the first layer.
        return self.runs_layer(0)

    def select_heads(self, n_heads: int, description: str) -> Selection:
        """Return this rank's heads. The `description` names them in the error if they do not divide evenly."""
        if self.split != "tensor":
            return Selection.of(n_heads)
        if n_heads % self.size:
            raise Indivisible(f"its {n_heads} {description} do not divide among {self.size} ranks")
        n_per_rank = n_heads // self.size
        first = self.rank * n_per_rank
        return Selection(n_heads, (range(first, first + n_per_rank),))

    def select_columns(self, n_columns: int, block_size: int, layer: int, description: str) -> Selection:
        """Return this rank's columns of a layer's matrix, in whole blocks.

        The blocks need not divide evenly. The ranks rotate from layer to layer, so that the extra blocks even out.
        """
        if self.split != "tensor":
            return Selection.of(n_columns)
        n_blocks = ceil_div(n_columns, block_size)
        if n_blocks < self.size:
            raise Indivisible(f"its {n_columns} {description} make {n_blocks} blocks, too few for {self.size} ranks")
        part = (self.rank + layer) % self.size
        first_block = n_blocks * part // self.size
        end_block = n_blocks * (part + 1) // self.size
        return Selection(n_columns, (range(first_block * block_size, min(end_block * block_size, n_columns)),))

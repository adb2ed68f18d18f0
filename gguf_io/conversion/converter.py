"""The base class of the converters, which list the GGUF metadata and tensors of one family of models.

A converter reads no weights. It yields a `TensorRule` for each GGUF tensor, and the driver checks and applies the
rules. A "source" is a tensor of the Hugging Face checkpoint. Shapes are in NumPy's order, so a matrix is
[outputs, inputs].
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gguf_io.conversion.checkpoint import SourceTensor
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.rope import RopeMetadata, read_rope

Shape = tuple[int, ...]
Transform = Callable[[np.ndarray], np.ndarray]

MAX_LAYERS = 4096


class TensorRule(NamedTuple):
    """Says how to build one GGUF tensor from tensors of the checkpoint."""

    name: str
    shape: Shape
    sources: Mapping[str, Shape]
    """Maps the name of each checkpoint tensor that is needed to the shape that it must have."""
    build: Callable[..., np.ndarray]
    """Takes the sources' values in order, and returns the tensor's. For a quantized `type` it returns bytes."""
    type: str | None = None
    """Fixes the tensor's GGUF type. With None, the tensor gets the output type that the user chose."""
    is_stack: bool = False
    """The tensor is its sources' rows, one source after another. It is then written a few rows at a time."""


def copy_rule(
    name: str, source: str, shape: Shape, transform: Transform = np.asarray, type: str | None = None
) -> TensorRule:
    """Return the rule for a tensor that has one source, of the same shape."""
    return TensorRule(name, shape, {source: shape}, transform, type)


def plus_one(weight: np.ndarray) -> np.ndarray:
    """Convert the weight of a norm that multiplies by `1 + weight` to that of a plain RMSNorm."""
    return weight.astype(np.float32) + 1


def negative_exp(a_log: np.ndarray) -> np.ndarray:
    """Convert a recurrent layer's `A_log` to the decay rates that GGUF stores as `ssm_a`."""
    return -np.exp(a_log.astype(np.float32))


class ModelConverter:
    """Converts a decoder whose layers have attention and a gated feed-forward network, under Llama's tensor names.

    A subclass sets `architecture`, and overrides only what differs. Most need no more than the class attributes,
    `hyperparameters`, `attention` and `feed_forward`.
    """

    architecture: str
    """This is the value of `general.architecture`, and the prefix of the hyperparameters' keys."""
    config_defaults: ClassVar[dict[str, Any]] = {}
    """These are the defaults of the model's class in `transformers`, which a config.json may leave out."""
    activation_key = "hidden_act"
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    """The architecture implies its activation, so `activation_key` in config.json must have one of these values."""
    layer_norms: ClassVar[dict[str, str]] = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    """Maps the GGUF name of each norm in a layer to the checkpoint's."""
    norm_transform: Transform = staticmethod(np.asarray)
    """This is applied to the weight of every norm."""
    has_qk_norm = False
    """Says whether each head's queries and keys pass through a norm."""
    supports_mtp = False
    """Says whether a checkpoint may have a multi-token prediction (MTP) head, stored as one more layer."""
    embedding_source = "model.embed_tokens"
    output_norm_source = "model.norm"
    quant_method: str | None = None
    """A quantized checkpoint converts only if its `quantization_config` names this method."""
    ignored_sources: str = r".*\.rotary_emb\.inv_freq"
    """Sources that match this pattern may be left out. Any other source that no rule uses stops the conversion."""

    def __init__(self, config: JsonConfig) -> None:
        config = JsonConfig(config.path, self.config_defaults | config.values)
        self.config = config
        self.n_vocab = config.positive_int("vocab_size")
        self.n_layers = config.positive_int("num_hidden_layers")
        self.hidden_size = config.positive_int("hidden_size")
        self.n_heads = config.positive_int("num_attention_heads")
        self.n_kv_heads = config.positive_int("num_key_value_heads", self.n_heads)
        self.head_dim = config.positive_int("head_dim", self.hidden_size // self.n_heads)
        if self.n_heads % self.n_kv_heads:
            raise config.error(f"{self.n_heads} attention heads do not divide among {self.n_kv_heads} key-value heads")

        needed = self.activations[0]
        activation = config.get(self.activation_key, str, needed)
        if activation not in self.activations:
            raise config.error(
                f"{self.activation_key} is {activation}, and the {self.architecture} architecture needs {needed}"
            )

        # The driver sets these from the checkpoint's tensors, once the weights have been downloaded.
        self.source_names: Collection[str] = ()
        self.source_shapes: Mapping[str, Shape] = {}
        self.source_tensors: Mapping[str, SourceTensor] = {}
        if self.supports_mtp:
            # An incomplete MTP head is left out, and so is a second one.
            self.ignored_sources += (
                rf"|model\.layers\.({self.n_layers}\.eh_proj|{self.n_layers + 1})\..*|(model\.)?mtp\..*"
            )

    def normalize_name(self, name: str) -> str:
        """Return the name by which the rules know a checkpoint's tensor."""
        # A checkpoint with no output layer has no "model." prefix.
        if name.startswith(("embed_tokens.", "layers.", "norm.")):
            return f"model.{name}"
        return name

    def has_source(self, layer: int, source: str) -> bool:
        """Return whether the checkpoint has a tensor, whose name is given relative to its layer."""
        return f"model.layers.{layer}.{source}" in self.source_names

    @property
    def has_mtp_head(self) -> bool:
        return (
            self.supports_mtp
            and self.has_source(self.n_layers, "eh_proj.weight")
            and self.has_source(self.n_layers, "enorm.weight")
        )

    def metadata(self) -> dict[str, Any]:
        """Return the model's GGUF keys in full, such as `llama.block_count`."""
        keys = self.hyperparameters()
        if self.has_mtp_head:
            keys["block_count"] = self.n_layers + 1
            keys["nextn_predict_layers"] = 1
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def hyperparameters(self) -> dict[str, Any]:
        """Return the model's GGUF keys without the architecture's prefix, such as `block_count`."""
        return {
            "vocab_size": self.n_vocab,
            "context_length": self.config.positive_int("max_position_embeddings", 2048),
            "block_count": self.n_layers,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.config.positive_int("intermediate_size"),
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.config.positive_number("rms_norm_eps", 1e-6),
            **self.rope().keys,
        }

    def rope(self) -> RopeMetadata:
        return read_rope(self.config, self.head_dim)

    def reject_option(self, key: str) -> None:
        """Raise an error if config.json turns on a feature that the GGUF architecture cannot express."""
        if self.config.values.get(key):
            raise self.config.error(f"models with {key} cannot be converted")

    def layers_of_type(self, layer_type: str, period: int) -> list[bool]:
        """Return for each layer whether it has `layer_type`, as opposed to full attention.

        If config.json has no `layer_types`, the last layer of every `period` has full attention.
        """
        if self.n_layers > MAX_LAYERS:
            raise self.config.error(f"num_hidden_layers is {self.n_layers}, and at most {MAX_LAYERS} convert")
        periodic = [layer_type if (layer + 1) % period else "full_attention" for layer in range(self.n_layers)]
        types = self.config.get("layer_types", list, periodic)
        if len(types) != self.n_layers or any(name not in (layer_type, "full_attention") for name in types):
            raise self.config.error(f"layer_types should name {layer_type} or full_attention for each layer")
        return [name == layer_type for name in types]

    def sliding_window_keys(self, period: int) -> dict[str, Any]:
        """Return the window's size, and which layers use it. By default, all but the last of every `period` do."""
        pattern = self.layers_of_type("sliding_attention", period)
        return {
            "attention.sliding_window": self.config.positive_int("sliding_window"),
            "attention.sliding_window_pattern": pattern,
        }

    def tensors(self) -> Iterator[TensorRule]:
        """Yield a rule for every tensor of the GGUF file, in the file's order."""
        embedding_shape = (self.n_vocab, self.hidden_size)
        yield copy_rule("token_embd.weight", f"{self.embedding_source}.weight", embedding_shape)
        for name, factors in self.rope().tensors.items():
            yield TensorRule(name, factors.shape, {}, factors.copy)
        yield from self.all_layers()
        yield from self.final_norm()
        if "lm_head.weight" in self.source_names or not self.config.get("tie_word_embeddings", bool, False):
            yield copy_rule("output.weight", "lm_head.weight", embedding_shape)

    def final_norm(self) -> Iterator[TensorRule]:
        yield self.norm("output_norm", self.output_norm_source)

    def all_layers(self) -> Iterator[TensorRule]:
        """Yield the rules of each layer and of the MTP head, with the layer's prefix added to all names."""
        for layer in range(self.n_layers):
            for rule in self.layer_tensors(layer):
                yield _in_layer(layer, rule)
        if self.has_mtp_head:
            layer = self.n_layers
            for rule in chain(self.layer_tensors(layer), self._mtp_tensors(layer)):
                yield _in_layer(layer, rule)

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        """Yield the rules of one layer. Here and in the methods below, names on both sides are relative to it."""
        for name, source in self.layer_norms.items():
            yield self.norm(name, source)
        yield from self.attention(layer)
        yield from self.feed_forward(layer)

    def attention(self, layer: int) -> Iterator[TensorRule]:
        return self.attention_projections(layer)

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        return self.mlp(layer, self.config.positive_int("intermediate_size"))

    def attention_projections(
        self, layer: int, qk_transform: Transform = np.asarray, has_output_gate: bool = False
    ) -> Iterator[TensorRule]:
        """Yield the Q, K, V and output projections, and the norms of Q and K if the model has them.

        `qk_transform` reorders the rows of Q and K. An output gate is computed by Q's matrix, and doubles its rows.
        """
        q_size = self.n_heads * self.head_dim
        q_shape = (2 * q_size if has_output_gate else q_size, self.hidden_size)
        kv_shape = (self.n_kv_heads * self.head_dim, self.hidden_size)
        yield from self.linear(layer, "attn_q", "self_attn.q_proj", q_shape, qk_transform)
        yield from self.linear(layer, "attn_k", "self_attn.k_proj", kv_shape, qk_transform)
        yield from self.linear(layer, "attn_v", "self_attn.v_proj", kv_shape)
        yield from self.linear(layer, "attn_output", "self_attn.o_proj", (self.hidden_size, q_size))
        if self.has_qk_norm:
            yield self.norm("attn_q_norm", "self_attn.q_norm", self.head_dim)
            yield self.norm("attn_k_norm", "self_attn.k_norm", self.head_dim)

    def mlp(self, layer: int, ffn_size: int, source: str = "mlp", suffix: str = "") -> Iterator[TensorRule]:
        """Yield a gated feed-forward network. `suffix` ends its GGUF names, as "_shexp" does for a shared expert."""
        yield from self.linear(layer, f"ffn_gate{suffix}", f"{source}.gate_proj", (ffn_size, self.hidden_size))
        yield from self.linear(layer, f"ffn_up{suffix}", f"{source}.up_proj", (ffn_size, self.hidden_size))
        yield from self.linear(layer, f"ffn_down{suffix}", f"{source}.down_proj", (self.hidden_size, ffn_size))

    def linear(
        self,
        layer: int,
        name: str,
        source: str,
        shape: Shape,
        transform: Transform = np.asarray,
        type: str | None = None,
    ) -> Iterator[TensorRule]:
        """Yield a linear layer's weight, and its bias if the checkpoint has one. `transform` applies to both."""
        yield copy_rule(f"{name}.weight", f"{source}.weight", shape, transform, type)
        if self.has_source(layer, f"{source}.bias"):
            yield copy_rule(f"{name}.bias", f"{source}.bias", shape[:1], transform)

    def norm(self, name: str, source: str, size: int | None = None) -> TensorRule:
        """Return the rule for a norm's weight, whose size is by default the hidden size."""
        return copy_rule(f"{name}.weight", f"{source}.weight", (size or self.hidden_size,), self.norm_transform)

    def _mtp_tensors(self, layer: int) -> Iterator[TensorRule]:
        """Yield what an MTP head has beyond an ordinary layer. It may share the last three with the model."""
        yield copy_rule("nextn.eh_proj.weight", "eh_proj.weight", (self.hidden_size, 2 * self.hidden_size))
        yield self.norm("nextn.enorm", "enorm")
        yield self.norm("nextn.hnorm", "hnorm")
        embedding_shape = (self.n_vocab, self.hidden_size)
        if self.has_source(layer, "shared_head.norm.weight"):
            yield self.norm("nextn.shared_head_norm", "shared_head.norm")
        if self.has_source(layer, "shared_head.head.weight"):
            yield copy_rule("nextn.shared_head_head.weight", "shared_head.head.weight", embedding_shape)
        if self.has_source(layer, "embed_tokens.weight"):
            yield copy_rule("nextn.embed_tokens.weight", "embed_tokens.weight", embedding_shape)


def _in_layer(layer: int, rule: TensorRule) -> TensorRule:
    sources = {f"model.layers.{layer}.{source}": shape for source, shape in rule.sources.items()}
    return rule._replace(name=f"blk.{layer}.{rule.name}", sources=sources)

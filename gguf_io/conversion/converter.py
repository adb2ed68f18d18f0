"""What a family's module tells the driver about a model, and the parts that most families share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.rope import RopeSettings

Shape = tuple[int, ...]
Change = Callable[[np.ndarray], np.ndarray]


class TensorRule(NamedTuple):
    """A GGUF tensor, and how to make it from checkpoint tensors, which must have these shapes."""

    name: str
    shape: Shape
    sources: Mapping[str, Shape]
    make: Callable[..., np.ndarray]
    type: str | None = None  # whatever was asked for. `make` returns a quantized type's bytes


def copied(name: str, source: str, shape: Shape, change: Change = np.asarray, type: str | None = None) -> TensorRule:
    return TensorRule(name, shape, {source: shape}, change, type)


def plus_one(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) + 1


class ModelConverter:
    """A stack of blocks of attention and a gated feed-forward layer. Each family says where it differs."""

    architecture: str
    defaults: ClassVar[dict[str, Any]] = {}  # `transformers`' own, which a config.json may leave out
    activation: ClassVar[tuple[str, ...]] = ("hidden_act", "silu", "swish")  # its key, and the values that convert
    # The checkpoint's name for each norm of a block, and what is done to every norm's weight.
    norms: ClassVar[dict[str, str]] = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    norm_change: Change = staticmethod(np.asarray)
    head_norms = False
    may_have_head = False  # a block after the last, which guesses the token after the next
    ends = "model.embed_tokens", "model.norm"
    quantization: str | None = None  # the one `quant_method` that its checkpoints may have
    # Checkpoint tensors that are safe to leave out. Any other that no rule uses stops the conversion.
    ignored: str = r".*\.rotary_emb\.inv_freq"

    def __init__(self, config: JsonConfig) -> None:
        self.config = config = JsonConfig(config.path, self.defaults | config.values)
        self.n_vocab, self.n_layers = config.size("vocab_size"), config.size("num_hidden_layers")
        self.width, self.n_heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.n_kv_heads = config.size("num_key_value_heads", self.n_heads)
        self.head_dim = config.size("head_dim", self.width // self.n_heads)
        if self.n_heads % self.n_kv_heads:
            raise config.fault(f"{self.n_heads} attention heads do not divide among {self.n_kv_heads} key-value heads")
        key, *accepted = self.activation
        if (activation := config.get(key, str, accepted[0])) not in accepted:
            raise config.fault(f"{key} is {activation}, and the {self.architecture} architecture needs {accepted[0]}")
        self.source_names: Collection[str] = ()  # the checkpoint's tensors, once its weights are at hand
        if self.may_have_head:
            self.ignored += rf"|model\.layers\.({self.n_layers}\.eh_proj|{self.n_layers + 1})\..*|(model\.)?mtp\..*"

    def renamed(self, name: str) -> str:
        """The name that the rules know a checkpoint's tensor by. A model with no output layer has no prefix."""
        return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name

    @property
    def has_head(self) -> bool:
        return self.may_have_head and all(self.has(self.n_layers, f"{name}.weight") for name in ("eh_proj", "enorm"))

    def metadata(self) -> dict[str, Any]:
        head = {"block_count": self.n_layers + 1, "nextn_predict_layers": 1} if self.has_head else {}
        return {f"{self.architecture}.{key}": value for key, value in (self.hyperparameters() | head).items()}

    def refuse(self, *flags: str) -> None:
        for key in flags:
            if self.config.values.get(key):
                raise self.config.fault(f"models with {key} cannot be converted")

    def layer_kinds(self, special: str, period: int) -> list[bool]:
        """Which layers are of the `special` type. If the configuration has no list, all but every `period`-th."""
        if self.n_layers > 1 << 12:
            raise self.config.fault(f"num_hidden_layers is {self.n_layers}, and at most {1 << 12} convert")
        usual = [special if (index + 1) % period else "full_attention" for index in range(self.n_layers)]
        types = self.config.get("layer_types", list, usual)
        if len(types) != self.n_layers or any(kind not in (special, "full_attention") for kind in types):
            raise self.config.fault(f"layer_types should name {special} or full_attention for each layer")
        return [kind == special for kind in types]

    def windows(self, period: int) -> dict[str, Any]:
        pattern = self.layer_kinds("sliding_attention", period)
        return {
            "attention.sliding_window": self.config.size("sliding_window"),
            "attention.sliding_window_pattern": pattern,
        }

    def rope(self) -> RopeSettings:
        return RopeSettings.read(self.config, self.head_dim)

    def hyperparameters(self) -> dict[str, Any]:
        """GGUF keys, without the architecture's prefix."""
        return {
            "vocab_size": self.n_vocab,
            "context_length": self.config.size("max_position_embeddings", 2048),
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.config.size("intermediate_size"),
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.config.positive_number("rms_norm_eps", 1e-6),
            **self.rope().keys,
        }

    def tensors(self) -> Iterator[TensorRule]:
        yield copied("token_embd.weight", f"{self.ends[0]}.weight", (self.n_vocab, self.width))
        for name, divisors in (("rope_freqs.weight", self.rope().divisors), *self.rope().tensors):
            if divisors is not None:
                yield TensorRule(name, divisors.shape, {}, divisors.copy)
        yield from self.blocks()
        yield self.norm("output_norm", self.ends[1])
        if "lm_head.weight" in self.source_names or not self.config.get("tie_word_embeddings", bool, False):
            yield copied("output.weight", "lm_head.weight", (self.n_vocab, self.width))

    def blocks(self) -> Iterator[TensorRule]:
        for index in range(self.n_layers + self.has_head):
            for rule in chain(self.block(index), self._head(index) if index == self.n_layers else ()):
                sources = {f"model.layers.{index}.{source}": shape for source, shape in rule.sources.items()}
                yield rule._replace(name=f"blk.{index}.{rule.name}", sources=sources)

    def _head(self, index: int) -> Iterator[TensorRule]:
        yield copied("nextn.eh_proj.weight", "eh_proj.weight", (self.width, 2 * self.width))
        yield from (self.norm(f"nextn.{name}", name) for name in ("enorm", "hnorm"))
        for source in ("shared_head.norm", "shared_head.head", "embed_tokens"):
            if self.has(index, f"{source}.weight"):
                name, table = f"nextn.{source.replace('.', '_')}", (self.n_vocab, self.width)
                yield self.norm(name, source) if "norm" in name else copied(f"{name}.weight", f"{source}.weight", table)

    def block(self, index: int) -> Iterator[TensorRule]:
        """Names on both sides are relative to the block."""
        yield from (self.norm(name, source) for name, source in self.norms.items())
        yield from self.attention(index)
        yield from self.feed_forward(index)

    def has(self, index: int, source: str) -> bool:
        return f"model.layers.{index}.{source}" in self.source_names

    def norm(self, name: str, source: str, size: int | None = None) -> TensorRule:
        return copied(f"{name}.weight", f"{source}.weight", (size or self.width,), self.norm_change)

    def linear(
        self, index: int, name: str, source: str, shape: Shape, change: Change = np.asarray, type: str | None = None
    ) -> Iterator[TensorRule]:
        yield copied(f"{name}.weight", f"{source}.weight", shape, change, type)
        if self.has(index, f"{source}.bias"):
            yield copied(f"{name}.bias", f"{source}.bias", shape[:1], change)

    def attention(self, index: int) -> Iterator[TensorRule]:
        return self.projections(index)

    def projections(self, index: int, turned: Change = np.asarray, queries_a_head: int = 1) -> Iterator[TensorRule]:
        """`turned` changes the rows of Q and K."""
        q_width, kv_width = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        yield from self.linear(index, "attn_q", "self_attn.q_proj", (queries_a_head * q_width, self.width), turned)
        yield from self.linear(index, "attn_k", "self_attn.k_proj", (kv_width, self.width), turned)
        yield from self.linear(index, "attn_v", "self_attn.v_proj", (kv_width, self.width))
        yield from self.linear(index, "attn_output", "self_attn.o_proj", (self.width, q_width))
        if self.head_norms:
            yield from (self.norm(f"attn_{side}_norm", f"self_attn.{side}_norm", self.head_dim) for side in "qk")

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        return self.dense(index, self.config.size("intermediate_size"))

    def dense(self, index: int, width: int, source: str = "mlp", suffix: str = "") -> Iterator[TensorRule]:
        for part, shape in (("gate", (width, self.width)), ("up", (width, self.width)), ("down", (self.width, width))):
            yield from self.linear(index, f"ffn_{part}{suffix}", f"{source}.{part}_proj", shape)

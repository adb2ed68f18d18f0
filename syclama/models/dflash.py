"""DFlash, a block drafter made of a few Qwen 3 layers. `layers/block_drafter.py` says what a block drafter does.

DFlash2 adds a short convolution before and after each attention and each feed-forward network, and a selector.
"""

from collections.abc import Sequence

from graphs.rope import Rope
from syclama.layers import (
    Activation,
    FeedForward,
    Layer,
    LazyRows,
    Norm,
    RMSNorm,
    Rows,
    Step,
    read_head_dim,
    read_rope,
)
from syclama.layers.block_drafter import BlockDrafter, Selector
from syclama.layers.network import AttentionState, Network
from syclama.weights import Weights

_DEFAULT_BLOCK_SIZE = 16
_MAX_BLOCK_SIZE = 128
_MAX_TOP_K = 128
_ACTIVATIONS = {
    "silu": Activation.SWIGLU,
    "gelu": Activation.GEGLU,
    "gelu_pytorch_tanh": Activation.GEGLU,
    "swigluoai": Activation.CLAMPED_SWIGLU,
}
_FLOAT_BYTES = 4


class DFlash(BlockDrafter):
    """The `dflash` architecture. It uses its target's embeddings and output layer, unless the file has its own."""

    def __init__(self, weights: Weights, target: Network) -> None:
        super().__init__(weights, target)
        self._check_variant()
        self.tapped_layers = self._read_tapped_layers(target)
        self.block_size = self.hparams.size("block_size", _DEFAULT_BLOCK_SIZE)
        if not 2 <= self.block_size <= _MAX_BLOCK_SIZE:
            raise weights.error(f"its block size is {self.block_size}, and must be from 2 to {_MAX_BLOCK_SIZE}")
        self.mask_token = weights.file.require("tokenizer.ggml.mask_token_id", int)
        if not 0 <= self.mask_token < self.n_vocab:
            raise self._for_another_model(target, f"its mask token is {self.mask_token}, of {self.n_vocab} tokens")
        self.suppressed_tokens = target.suppressed_tokens
        self.is_dflash2 = "selector_hidden.weight" in weights

        self._declare_embeddings(target)
        self._tap_proj = weights.projection("", len(self.tapped_layers) * self.n_embd, {"fc": self.n_embd})
        self._tap_norm = RMSNorm(weights.vector("enc.output_norm.weight", self.n_embd), self.epsilon)
        self._attentions: list[_Attention] = []
        self.declare_layers()
        self.output_norm = RMSNorm(weights.vector("output_norm.weight", self.n_embd), self.epsilon)
        self.output = target.output
        if "output.weight" in weights:
            self.output = weights.projection("", self.n_embd, {"output": self.n_vocab})
        # Only the selector cares for more than the order of the logits.
        self._logit_scale = 0.0
        if self.is_dflash2:
            self.selector = self._declare_selector()
            self._logit_scale = self.hparams.number("logit_scale", 0.0)
            self.final_logit_softcap = self.hparams.number("final_logit_softcapping", 0.0)

    def _for_another_model(self, target: Network, reason: str) -> Exception:
        return self.weights.error(f"this drafter is for another model than {target.weights.file.path.name}: {reason}")

    def _check_variant(self) -> None:
        """llama.cpp has other drafters under this architecture's name."""
        if "markov_w1.weight" in self.weights or any("lilicorr" in key for key in self.weights.file.metadata):
            raise self.weights.error("DSpark and LiliCorr drafters are not supported; use a DFlash or DFlash2 one")

    def _read_tapped_layers(self, target: Network) -> tuple[int, ...]:
        layers = self.weights.file.require("dflash.target_layers", list)
        if not layers or not all(isinstance(layer, int) and layer >= 0 for layer in layers):
            raise self.weights.error("dflash.target_layers should hold the indices of some layers")
        if self.n_embd != target.n_embd:
            raise self._for_another_model(target, f"its hidden size is {self.n_embd}, and not {target.n_embd}")
        if max(layers) >= len(target.states):
            raise self._for_another_model(target, f"it reads layer {max(layers)}, of {len(target.states)} layers")
        if max(layers) > target.last_stateful_layer:
            raise self.weights.error(
                f"this drafter reads layer {max(layers)} for the whole prompt, and {target.weights.file.path.name} "
                f"skips the layers after {target.last_stateful_layer} there; use another source of drafts"
            )
        return tuple(layers)

    def _declare_embeddings(self, target: Network) -> None:
        table = target.embeddings
        if "token_embd.weight" in self.weights:
            table = self.weights.embedding_table("token_embd", self.n_vocab, self.n_embd)
        elif not target.weights.holds(table) and not target.weights.is_offloaded(table):  # It is on another device.
            table = self.weights.table_from(target.weights.sources_of(table)[0].weight, self.n_vocab, self.n_embd)
        self.embeddings = table
        self.embedding_factor = self.hparams.number("embedding_scale", 0.0) or 1.0

    def _declare_selector(self) -> Selector:
        top_k = self.hparams.size("selector_top_k")
        if top_k > min(_MAX_TOP_K, self.n_vocab):
            raise self.weights.error(f"selector_top_k is {top_k}, and can be at most {min(_MAX_TOP_K, self.n_vocab)}")
        rank = self.hparams.size("selector_rank")
        return Selector(
            top_k,
            gate_proj=self.weights.projection("", self.n_embd, {"selector_hidden": rank}),
            predecessors=self.weights.embedding_table("selector_predecessor", self.n_vocab, rank),
            successors=self.weights.embedding_table("selector_successor", self.n_vocab, rank),
        )

    def count_layers(self) -> int:
        n_layers = self.hparams.size("block_count")
        self.weights.tensor(f"blk.{n_layers - 1}.attn_norm.weight")  # This fails early if the count is too large.
        return n_layers

    def setup(self) -> None:
        self._rope = read_rope(self)
        name = self.hparams.text("hidden_activation", "silu")
        if name not in _ACTIVATIONS:
            raise self.weights.error(f"the activation {name} is not supported; supported are {', '.join(_ACTIVATIONS)}")
        self._activation = _ACTIVATIONS[name]

    def make_layer(self, layer: int) -> Layer:
        has_rope = self.hparams.per_layer("attention.rope_pattern", self.n_layers)
        attention = _Attention(self, layer, self._rope if not has_rope or has_rope[layer] else None)
        self._attentions.append(attention)
        return _Layer(self, layer, attention, FeedForward(self, layer, self._activation))

    def fill_cache(self, step: Step, taps: Rows) -> None:
        (context,) = step.matmul(taps, self._tap_proj)
        for attention in self._attentions:
            attention.fill_cache(step, self._tap_norm(context))

    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        step.matmul(self.output_norm(x), self.output.only_rows(tokens), out)
        if self._logit_scale:
            step.scale(out, self._logit_scale)
        if self.final_logit_softcap:
            step.softcap(out, self.final_logit_softcap)


class _Attention:
    """Qwen 3's attention. Q has a matmul of its own, since the target's hidden states need only K and V."""

    def __init__(self, model: DFlash, layer: int, rope: Rope | None) -> None:
        self._layer = layer
        self._rope = rope
        model.ropes[layer] = rope
        n_heads = model.layer_size("attention.head_count", layer)
        n_kv_heads = model.layer_size("attention.head_count_kv", layer, n_heads)
        if n_heads % n_kv_heads:
            raise model.weights.error(f"its {n_heads} heads do not divide among {n_kv_heads} KV heads")
        head_dim = read_head_dim(model)
        self._sinks = model.vector(layer, "attn_sinks", n_heads) if model.has_tensor(layer, "attn_sinks") else None
        self.state = AttentionState(
            n_heads,
            n_kv_heads,
            head_dim,
            head_dim,
            window=model.sliding_window(layer, full_attention_every=1),
            scale=model.hparams.number("attention.scale", 0.0) or None,
            sinks=self._sinks is not None,
            two_way_spans=not model.hparams.flag("attention.causal", False),
        )
        # Without a matrix of its own, V is K's projection after a norm, as in Gemma 4.
        has_v = model.has_tensor(layer, "attn_v")
        kv_names = ("attn_k", "attn_v") if has_v else ("attn_k",)
        self._q_proj = model.projection(layer, model.n_embd, attn_q=n_heads * head_dim)
        self._kv_proj = model.projection(layer, model.n_embd, **dict.fromkeys(kv_names, n_kv_heads * head_dim))
        self._q_norm = model.norm(layer, "attn_q_norm", head_dim)
        self._k_norm = model.norm(layer, "attn_k_norm", head_dim)
        self._v_norm = None if has_v else Norm(None, model.epsilon)
        self._out_proj = model.projection(layer, n_heads * head_dim, attn_output=model.n_embd)
        self._value_scale = model.hparams.number("attention.value_scale", 0.0)

    def _keys_and_values(self, step: Step, x: LazyRows) -> tuple[Rows, Rows]:
        projected = step.matmul(x, self._kv_proj)
        k = step.norm(projected[0], self._k_norm, head_dim=self.state.head_dim)
        if self._v_norm:
            return k, step.norm(projected[0], self._v_norm, head_dim=self.state.head_dim)
        return k, projected[1]

    def fill_cache(self, step: Step, context: LazyRows) -> None:
        step.store_kv(self._layer, self._keys_and_values(step, context), self._rope)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        """Map [tokens, n_embd] to the same, through the output projection."""
        (q,) = step.matmul(x, self._q_proj)
        q = step.norm(q, self._q_norm, head_dim=self.state.head_dim)
        heads = step.attention(self._layer, q, self._keys_and_values(step, x), self._rope, self._sinks)
        output = step.project(heads, self._out_proj)
        return step.scale(output, self._value_scale) if self._value_scale else output


class _Convolutions:
    """DFlash2's two convolutions around one half of a layer. That half's input gives the dynamic weights of both."""

    def __init__(self, model: DFlash, layer: int, name: str) -> None:
        self._block_size = model.block_size
        self._n_taps = model.hparams.size("conv_kernel_size")
        group_size = model.hparams.size("conv_group_size")
        if model.n_embd % group_size:
            raise model.weights.error(f"conv_group_size is {group_size}, and must divide {model.n_embd}")
        self._n_dynamic = self._n_taps * model.n_embd // group_size
        base = model.weights.vector(f"blk.{layer}.{name}_conv_base", 2, self._n_taps, model.n_embd)
        self._bases = (base.at(0), base.at(_FLOAT_BYTES * self._n_taps * model.n_embd))
        self._dynamic_proj = model.projection(layer, model.n_embd, **{f"{name}_conv_proj": 2 * self._n_dynamic})

    def dynamic_weights(self, step: Step, x: Rows) -> Rows:
        return step.matmul(x, self._dynamic_proj)[0]

    def __call__(self, step: Step, side: int, x: Rows, dynamic: Rows) -> Rows:
        """`side` is 0 for the input, and 1 for the output."""
        own = dynamic.columns(side * self._n_dynamic, self._n_dynamic)
        return step.convolve_block(x, self._bases[side], own, self._n_taps, self._block_size)


class _Half:
    """What surrounds a layer's attention or its feed-forward network: norms, and in DFlash2 convolutions."""

    def __init__(self, model: DFlash, layer: int, name: str, post_norm: str) -> None:
        self._norm = model.norm(layer, f"{name}_norm")
        self._convolutions = _Convolutions(model, layer, name) if model.is_dflash2 else None
        self._post_norm = model.norm(layer, post_norm) if model.has_tensor(layer, post_norm) else None

    def output(self, step: Step, x: Rows, inner: _Attention | FeedForward) -> Rows:
        convolve = self._convolutions
        if not convolve:
            return inner(step, self._norm(x))
        normalized = step.norm(x, self._norm)
        dynamic = convolve.dynamic_weights(step, normalized)
        output = inner(step, LazyRows(convolve(step, 0, normalized, dynamic)))
        return convolve(step, 1, output, dynamic)

    def add(self, step: Step, output: Rows, onto: Rows) -> None:
        if self._post_norm:
            step.norm(output, self._post_norm, residual=onto, out=onto)
        else:
            step.add(output, onto)


class _Layer:
    """A pre-norm block. Drafters for Gemma also have a norm after each half, and a factor on the layer's output."""

    def __init__(self, model: DFlash, layer: int, attention: _Attention, ffn: FeedForward) -> None:
        self.state = attention.state
        self._attention = attention
        self._ffn = ffn
        self._around_attention = _Half(model, layer, "attn", "post_attention_norm")
        self._around_ffn = _Half(model, layer, "ffn", "post_ffw_norm")
        self._output_scale = 1.0
        if model.has_tensor(layer, "layer_output_scale"):
            self._output_scale = float(model.weights.read_now(f"blk.{layer}.layer_output_scale.weight", 1)[0])

    def mix(self, step: Step, x: Rows) -> Rows:
        return self._around_attention.output(step, x, self._attention)

    def finish(self, step: Step, x: Rows, mixed: Rows) -> None:
        self._around_attention.add(step, mixed, onto=x)
        self._around_ffn.add(step, self._around_ffn.output(step, x, self._ffn), onto=x)
        if self._output_scale != 1:
            step.scale(x, self._output_scale)

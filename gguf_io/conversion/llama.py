"""`LlamaForCausalLM` to the `llama` architecture."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gguf_io.conversion.family import Recipe, TensorRule
from gguf_io.conversion.settings import Settings


def recipe(config: Settings) -> Recipe:
    _refuse_variants(config)
    n_vocab = config.size("vocab_size")
    n_layers = config.size("num_hidden_layers")
    width = config.size("hidden_size")
    ffn_width = config.size("intermediate_size")
    n_heads = config.size("num_attention_heads")
    n_kv_heads = config.size("num_key_value_heads", n_heads)
    head_dim = config.size("head_dim", width // n_heads)
    tied = config.get("tie_word_embeddings", bool, False)
    if n_heads % n_kv_heads:
        raise config.fault(f"{n_heads} attention heads do not divide among {n_kv_heads} key-value heads")
    if head_dim % 2:
        raise config.fault(f"RoPE needs an even head size, and this model's is {head_dim}")

    def tensors() -> Iterator[TensorRule]:
        interleave = partial(_interleave_rope_pairs, head_dim=head_dim)
        yield TensorRule("token_embd.weight", "model.embed_tokens.weight", (n_vocab, width))
        for layer in range(n_layers):
            for name, source, shape, transform in (
                ("attn_norm", "input_layernorm", (width,), None),
                ("attn_q", "self_attn.q_proj", (n_heads * head_dim, width), interleave),
                ("attn_k", "self_attn.k_proj", (n_kv_heads * head_dim, width), interleave),
                ("attn_v", "self_attn.v_proj", (n_kv_heads * head_dim, width), None),
                ("attn_output", "self_attn.o_proj", (width, n_heads * head_dim), None),
                ("ffn_norm", "post_attention_layernorm", (width,), None),
                ("ffn_gate", "mlp.gate_proj", (ffn_width, width), None),
                ("ffn_up", "mlp.up_proj", (ffn_width, width), None),
                ("ffn_down", "mlp.down_proj", (width, ffn_width), None),
            ):
                yield TensorRule(
                    f"blk.{layer}.{name}.weight", f"model.layers.{layer}.{source}.weight", shape, transform
                )
        yield TensorRule("output_norm.weight", "model.norm.weight", (width,))
        yield TensorRule("output.weight", "lm_head.weight", (n_vocab, width), optional=tied)

    hyperparameters = {
        "vocab_size": n_vocab,
        "context_length": config.size("max_position_embeddings", 2048),
        "block_count": n_layers,
        "embedding_length": width,
        "feed_forward_length": ffn_width,
        "attention.head_count": n_heads,
        "attention.head_count_kv": n_kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.positive_number("rms_norm_eps", 1e-6),
        "rope.dimension_count": head_dim,
        "rope.freq_base": _rope_base(config),
    }
    return Recipe("llama", n_vocab, hyperparameters, tensors(), ignored_suffixes=(".rotary_emb.inv_freq",))


def _refuse_variants(config: Settings) -> None:
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        if config.get(key, bool, False):
            raise config.fault(f"models with {key} cannot be converted")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.fault(f"hidden_act is {activation}, and the llama architecture needs silu")


def _rope_base(config: Settings) -> float:
    # `transformers` 5 moved rope_theta and rope_scaling into rope_parameters.
    base = config.positive_number("rope_theta", 10000.0)
    for rope in (config, config.section("rope_scaling"), config.section("rope_parameters")):
        scaling = rope.get("rope_type", str, rope.get("type", str, "default"))
        if scaling != "default":
            raise config.fault(f"models with RoPE scaling ({scaling}) cannot be converted")
        if rope.positive_number("partial_rotary_factor", 1.0) != 1.0:
            raise config.fault("models with a partial_rotary_factor cannot be converted")
        base = rope.positive_number("rope_theta", base)
    return base


def _interleave_rope_pairs(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """`transformers` rotates row i of a head with row i + head_dim / 2; GGUF's llama rotates neighbouring rows."""
    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[-1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)

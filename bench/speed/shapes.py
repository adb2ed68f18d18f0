"""The layer shapes of real models, from which `synthetic:NAME` models are built.

Settings have the names that they have in the models' published `config.json` files.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Shape:
    """The sizes of one real model."""

    family: str
    """The name of its class in `transformers`, without "ForCausalLM"."""
    n_layers: int
    hidden_size: int
    intermediate_size: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    settings: dict[str, Any] = field(default_factory=dict)
    """Further entries of its `config.json`."""
    period: int = 2
    """The fewest layers in which each kind of layer has its real share. This is the default number of layers."""

    def config(self, n_layers: int, vocab_size: int) -> dict[str, Any]:
        """Return the `config.json` of a model with these shapes, but with fewer layers and a smaller vocabulary."""
        # The layers that reuse another's KV cache keep their share, rounded down to whole periods.
        n_shared = self.settings.get("num_kv_shared_layers", 0) * n_layers // self.n_layers
        return {
            "max_position_embeddings": 131072,
            "rope_theta": 5e5,
            "rms_norm_eps": 1e-5,
            "num_hidden_layers": n_layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": vocab_size,
            **self.settings,
            "num_kv_shared_layers": n_shared // self.period * self.period,
        }


def _experts(count: int, used: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": used, "top_k_experts": used, "moe_intermediate_size": width}


_QWEN3_30B = _experts(128, 8, 768) | {"norm_topk_prob": True}
_QWEN35 = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN36_27B = _QWEN35 | {"linear_num_value_heads": 48}
_QWEN35_35B = _QWEN35 | _experts(256, 8, 512) | {"shared_expert_intermediate_size": 512}
_FLASH_NEXT = {
    **_QWEN36_27B,
    **_experts(512, 10, 640),
    "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# No Qwen 4 is published under that name. Its two shapes are the defaults of its classes in `transformers`.
_FLASH_NEXT |= {"ple_layer_ids": [2], "eos_token_id": 0}
_QWEN4_MOE = _QWEN35 | _experts(512, 10, 512) | {"shared_expert_intermediate_size": 512}
_GEMMA3 = {"sliding_window": 1024}
_GEMMA4 = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "final_logit_softcapping": 30}
_GEMMA4_E4B = _GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18}
_GEMMA4_26B = {
    **_GEMMA4,
    **_experts(128, 8, 704),
    "sliding_window": 1024,
    "enable_moe_block": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}
_GPT_OSS = _experts(32, 4, 2880) | {"sliding_window": 128}

# The numbers are the layers, hidden size, intermediate size, heads, KV heads, head size and vocabulary size.
SHAPES = {
    "smollm2-135m": Shape("Llama", 30, 576, 1536, 9, 3, 64, 49152),
    "llama-3.2-1b": Shape("Llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "llama-3.2-3b": Shape("Llama", 28, 3072, 8192, 24, 8, 128, 128256),
    "llama-3.1-8b": Shape("Llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "llama-3.1-70b": Shape("Llama", 80, 8192, 28672, 64, 8, 128, 128256),
    "qwen3-30b-a3b": Shape("Qwen3Moe", 48, 2048, 6144, 32, 4, 128, 151936, _QWEN3_30B),
    "qwen3.5-9b": Shape("Qwen3_5", 32, 4096, 12288, 16, 4, 256, 248320, _QWEN35, period=4),
    "qwen3.6-27b": Shape("Qwen3_5", 64, 5120, 17408, 24, 4, 256, 248320, _QWEN36_27B, period=4),
    "qwen3.5-35b-a3b": Shape("Qwen3_5Moe", 40, 2048, 512, 16, 2, 256, 248320, _QWEN35_35B, period=4),
    "qwen3.8-flash-next": Shape("Qwen4Exp", 48, 2560, 640, 24, 2, 256, 248320, _FLASH_NEXT, period=4),
    "qwen4": Shape("Qwen4", 40, 2048, 12288, 16, 2, 256, 248320, _QWEN35, period=4),
    "qwen4-moe": Shape("Qwen4Moe", 40, 2048, 512, 16, 2, 256, 248320, _QWEN4_MOE, period=4),
    "gemma-3-4b": Shape("Gemma3", 34, 2560, 10240, 8, 4, 256, 262208, _GEMMA3, period=6),
    "gemma-4-e4b": Shape("Gemma4", 42, 2560, 10240, 8, 2, 256, 262144, _GEMMA4_E4B, period=6),
    "gemma-4-26b-a4b": Shape("Gemma4", 30, 2816, 2112, 16, 8, 256, 262144, _GEMMA4_26B, period=6),
    "gpt-oss-20b": Shape("GptOss", 24, 2880, 2880, 64, 8, 64, 201088, _GPT_OSS),
}

"""The sizes of real models, under the keys of their published configurations."""

from typing import Any, NamedTuple

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


class Shape(NamedTuple):
    family: str  # its class in `transformers`
    sizes: tuple[int, ...]  # under _KEYS
    vocabulary: int
    more: dict[str, Any] = {}  # noqa: RUF012 - never changed
    period: int = 2  # the fewest layers that have each kind in its real share

    @property
    def layers(self) -> int:
        return self.sizes[0]

    def config(self, layers: int, vocabulary: int) -> dict[str, Any]:
        shared = self.more.get("num_kv_shared_layers", 0) * layers // self.layers // self.period * self.period
        shrunk = {"num_hidden_layers": layers, "vocab_size": vocabulary, "num_kv_shared_layers": shared}
        usual = {"max_position_embeddings": 131072, "rope_theta": 5e5, "rms_norm_eps": 1e-5}
        return usual | dict(zip(_KEYS, self.sizes, strict=True)) | self.more | shrunk


def _experts(count: int, used: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": used, "top_k_experts": used, "moe_intermediate_size": width}


_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_GEMMA4 = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "final_logit_softcapping": 30}
_GEMMA4_E4B = _GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18}
_GEMMA4_26B = _GEMMA4 | _experts(128, 8, 704) | {"sliding_window": 1024, "enable_moe_block": True}
_GEMMA4_26B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_QWEN35_35B = _DELTA_NET | _experts(256, 8, 512) | {"shared_expert_intermediate_size": 512}

SHAPES = {
    "smollm2-135m": Shape("Llama", (30, 576, 1536, 9, 3, 64), 49152),
    "llama-3.2-1b": Shape("Llama", (16, 2048, 8192, 32, 8, 64), 128256),
    "llama-3.2-3b": Shape("Llama", (28, 3072, 8192, 24, 8, 128), 128256),
    "llama-3.1-8b": Shape("Llama", (32, 4096, 14336, 32, 8, 128), 128256),
    "llama-3.1-70b": Shape("Llama", (80, 8192, 28672, 64, 8, 128), 128256),
    "qwen3-30b-a3b": Shape(
        "Qwen3Moe", (48, 2048, 6144, 32, 4, 128), 151936, _experts(128, 8, 768) | {"norm_topk_prob": True}
    ),
    "qwen3.5-9b": Shape("Qwen3_5", (32, 4096, 12288, 16, 4, 256), 248320, _DELTA_NET, 4),
    "qwen3.6-27b": Shape(
        "Qwen3_5", (64, 5120, 17408, 24, 4, 256), 248320, _DELTA_NET | {"linear_num_value_heads": 48}, 4
    ),
    "qwen3.5-35b-a3b": Shape("Qwen3_5Moe", (40, 2048, 512, 16, 2, 256), 248320, _QWEN35_35B, 4),
    "gemma-3-4b": Shape("Gemma3", (34, 2560, 10240, 8, 4, 256), 262208, {"sliding_window": 1024}, 6),
    "gemma-4-e4b": Shape("Gemma4", (42, 2560, 10240, 8, 2, 256), 262144, _GEMMA4_E4B, 6),
    "gemma-4-26b-a4b": Shape("Gemma4", (30, 2816, 2112, 16, 8, 256), 262144, _GEMMA4_26B, 6),
    "gpt-oss-20b": Shape(
        "GptOss", (24, 2880, 2880, 64, 8, 64), 201088, _experts(32, 4, 2880) | {"sliding_window": 128}
    ),
}

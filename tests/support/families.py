"""Small random `transformers` models of each architecture, which serve as references.

Matrix rows have 256 values, so that K-quants can be applied to them.
"""

import copy

from tests.support.vocabularies import VOCAB_SIZE, save_tokenizer

WINDOW = 24
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_STRETCH = {"factor": 8.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e3, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, **_STRETCH}
_LINEAR = {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 64}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {"full_attention": _LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}},
}
GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": _ALTERNATING,
    "global_head_dim": 128,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
_QWEN35 = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_QWEN4 = _QWEN35 | {"hc_lowrank": 64, "output_gate_type": "sigmoid"}
# With few heads, ReLU gives some blocks a score of exactly 0, and `torch.topk` breaks such ties in no stated order.
_QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 64}
_QWEN4 |= {"indexer_budget": 32, "indexer_compress_ratio": 4}
_QWEN4_MOE = _QWEN4 | _EXPERTS | {"shared_expert_intermediate_size": 256}
# These n-gram embeddings have rows of 20 values, in a table of 7 parts.
NGRAMS = {"ple_layer_ids": [3], "ple_embed_dim": 80, "heads_per_ngram": 2, "ngram_vocab_size_base": 200}
NGRAMS |= {"split_ngram_parts": 7, "eos_token_id": 2}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "routed_scaling_factor": 1.5}
_GROUPED = _ROUTED | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 256, "q_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 96}
_LATENT |= {"num_key_value_heads": 4}
_MSCALE = _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
_QUERY_SCALING = {"mscale": 1.0, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 32, "factor": 32.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1 + i / 20 for i in range(24)], "long_factor": [1 + i / 2 for i in range(24)]}
_NEMOTRON = _ROUTED | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "moe"]}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 64, "n_groups": 2, "chunk_size": 32}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 512, "num_hidden_layers": 5, "use_mamba_kernels": False}
# Each family has the name of its class in `transformers`, and the settings of its configuration.
FAMILIES = {
    "llama3": ("Llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("Mistral", {"rope_parameters": _LINEAR, "sliding_window": None}),
    "mixtral": ("Mixtral", {"rope_parameters": _YARN, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 128, "rope_parameters": _YARN}),
    "qwen3moe": ("Qwen3Moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3", _GEMMA3),
    "gpt-oss": ("GptOss", {"sliding_window": WINDOW, "num_local_experts": 6, "rope_parameters": _YARN}),
    "qwen35": ("Qwen3_5", _QWEN35),
    "qwen35moe": ("Qwen3_5Moe", _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 256}),
    "gemma4": (
        "Gemma4",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": _ALTERNATING * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4moe": (
        "Gemma4",
        GEMMA4
        | _EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 3, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "mistral3": ("Ministral3", {"rope_parameters": _MSCALE | _QUERY_SCALING}),
    "phi3": ("Phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}),
    "qwen3next": (
        "Qwen3Next",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 256, "rope_parameters": {"rope_theta": 1e3}},
    ),
    "glm4moe": ("Glm4Moe", _GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek2": ("DeepseekV3", _GROUPED | _LATENT | {"rope_parameters": _MSCALE}),
    "nemotron_h_moe": ("NemotronH", _NEMOTRON),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 8}),
}
# These are further classes and settings of the same GGUF architectures.
VARIANTS = {
    "glm-flash": ("Glm4MoeLite", _ROUTED | _LATENT),
    "deepseek-v2": ("DeepseekV2", _ROUTED | _LATENT | {"q_lora_rank": None}),
    "nemotron-latent": ("NemotronH", _NEMOTRON | {"moe_latent_size": 128}),
    "phi3-short": ("Phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 512}),
}
# The llama.cpp that the tests compare with is older than these architectures.
RECENT = {
    "qwen4": ("Qwen4", _QWEN4 | {"num_hidden_layers": 4, "output_gate_type": None}),
    "qwen4moe": (
        "Qwen4Moe",
        _QWEN4_MOE | {"hc_count": 3, "hc_lowrank": 40} | NGRAMS | {"ple_layer_ids": [1], "ngram_size": 5},
    ),
    "qwen4exp": ("Qwen4Exp", NGRAMS | _QWEN4_MOE),
}
# For these, llama.cpp differs from `transformers`. docs/models.md lists the differences.
DISPUTED = {
    "mistral-window": ("Mistral", {"sliding_window": WINDOW}),
    "gemma3-scale": ("Gemma3", _GEMMA3 | {"query_pre_attn_scalar": 40}),
    "gpt-oss-ramp": ("GptOss", FAMILIES["gpt-oss"][1] | {"rope_parameters": _YARN | {"truncate": False}}),
}


def _randomize_vector(name, weight, model_type, generator):
    """Fill the weight of a norm, or a similar scale."""
    gain = 1.0
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        # Gemma 4 does not scale its attention scores down, so it needs a smaller gain.
        gain = 0.55 if model_type.startswith("gemma4") else 1.7
    weight.uniform_(0.7 * gain, 1.3 * gain, generator=generator)
    # These models add 1 to the weights of their norms.
    adds_one = model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
    if adds_one and not name.endswith("linear_attn.norm.weight"):
        weight -= 1.0
    if name.endswith("router.scale"):
        weight *= 16


def _randomize_matrix(name, weight, model_type, generator):
    gain = 1.7 if name.endswith(("q_proj.weight", "k_proj.weight")) else 1.0
    fan_in = weight.shape[-1]
    if model_type == "gpt_oss":
        fan_in = weight.shape[1]
        # gpt-oss clamps its experts' activations at 7, so they must be large enough to reach that.
        if name.endswith("gate_up_proj"):
            gain = 3.0
        elif name.endswith("down_proj"):
            gain = 0.1
    weight.normal_(0, gain * fan_in**-0.5, generator=generator)


def randomize(model, seed=0):
    """Give a model random weights that make its attention peaked, and return it.

    With the usual small weights, attention is almost uniform, and a wrong RoPE, window or sink would go unnoticed.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.requires_grad_(False).state_dict().items():
        if not weight.is_floating_point():  # It is a constant of a hash.
            continue
        if name.endswith("sinks"):
            weight.uniform_(3, 8, generator=generator)
        elif name.endswith("A_log"):
            weight.uniform_(-4, 0, generator=generator)
        elif name.endswith("bias"):
            weight.normal_(0, 0.3, generator=generator)
        elif weight.ndim == 1:
            _randomize_vector(name, weight, model.config.model_type, generator)
        elif weight.ndim:  # A scalar, such as the bound of a clipped layer, keeps its value.
            _randomize_matrix(name, weight, model.config.model_type, generator)
    return model.eval()


def make_family(name, **overrides):
    """Return the named `transformers` model. `overrides` change its configuration."""
    import transformers

    kind, settings = (FAMILIES | VARIANTS | RECENT | DISPUTED)[name]
    architecture = getattr(transformers, f"{kind}ForCausalLM")
    # A configuration writes into its RoPE parameters, which several families share.
    settings = copy.deepcopy(SIZES | settings | overrides)
    # The other implementations of attention leave out softcaps.
    config = architecture.config_class(**settings, attn_implementation="eager")
    return randomize(architecture(config))


def save_family(folder, name, **overrides):
    """Save the named model and a tokenizer as a checkpoint, and return the model."""
    model = make_family(name, **overrides)
    model.save_pretrained(folder)
    save_tokenizer(folder, "gemma4" if name.startswith("gemma4") else "llama-bpe")
    return model

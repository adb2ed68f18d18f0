"""Small DFlash drafters for the families' models, and what they guess in float64 NumPy."""

import json
from typing import NamedTuple

import numpy as np

import gguf_io
from tests.support.families import SIZES, WINDOW
from tests.support.models import edited_copy

BLOCK = 8
MASK = 3
WIDTH = SIZES["hidden_size"]
HEAD_DIM = 64
N_TAPS, GROUP, RANK, TOP_K = 2, 16, 32, 8
_EPSILON = 1e-6
_ROPE_BASE = 1e4
_LAYER_TYPES = ["sliding_attention", "full_attention"]
_SOFTCAP, _LOGIT_SCALE = 6.0, 1.5


class Checkpoint(NamedTuple):
    """A saved drafter, and what the reference needs of it."""

    path: object  # This is the GGUF file.
    weights: dict
    target_layer_ids: list


def _random_weights(version, n_kv_heads, n_tapped):
    rng = np.random.default_rng(version)
    shapes = {"fc.weight": (WIDTH, n_tapped * WIDTH), "hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
    layer = {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm.weight": (HEAD_DIM,) for name in "qk"}
    layer |= {f"self_attn.{name}_proj.weight": (WIDTH, WIDTH) for name in "qo"}
    layer |= {f"self_attn.{name}_proj.weight": (n_kv_heads * HEAD_DIM, WIDTH) for name in "kv"}
    layer |= {f"mlp.{name}_proj.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    if version == 2:
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, N_TAPS, WIDTH)
            layer[f"{name}.kernel_projection.weight"] = (2 * N_TAPS * WIDTH // GROUP, WIDTH)
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, WIDTH)
        for name in ("predecessor", "successor"):
            shapes[f"candidate_selector.{name}_codebook"] = (SIZES["vocab_size"], RANK)
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}

    def draw(name, shape):
        if len(shape) == 1:
            return rng.uniform(0.7, 1.7, shape)
        return rng.normal(0, 0.5 if name.endswith(("codebook", "base_kernel")) else shape[-1] ** -0.5, shape)

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


def _make_copier(weights):
    """Have attention spread the anchor's embedding over the block, and weaken all else. Each guess is the anchor."""
    for name, values in weights.items():
        if name.endswith(("v_proj.weight", "o_proj.weight")):
            values[:] = np.eye(WIDTH)
        elif name.endswith("base_kernel"):
            values[:] = np.eye(N_TAPS)[0][:, None]
        elif name.endswith(("q_norm.weight", "hidden_norm.weight", "down_proj.weight", "projection.weight")):
            values *= 1e-4


def save_drafter(folder, target_folder, version, target_layer_ids=(0, 1), copies=False):
    """Save a checkpoint for the model in `target_folder`, and convert it. It is random, unless it `copies`."""
    import safetensors.numpy

    n_kv_heads = 4 if copies else 2
    weights = _random_weights(version, n_kv_heads, len(target_layer_ids))
    if copies:
        _make_copier(weights)
    settings = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": list(target_layer_ids)}
    if version == 2:
        settings |= {"conv_kernel_size": N_TAPS, "conv_group_size": GROUP, "selector_rank": RANK}
        settings |= {"selector_top_k": TOP_K, "final_logit_softcapping": _SOFTCAP, "output_multiplier": _LOGIT_SCALE}
    config = SIZES | {
        "architectures": ["DFlash2DraftModel" if version == 2 else "DFlashDraftModel"],
        "num_key_value_heads": n_kv_heads,
        "rms_norm_eps": _EPSILON,
        "rope_theta": _ROPE_BASE,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": _LAYER_TYPES,
        "dflash_config": settings,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    gguf_io.convert(folder, folder / "drafter.gguf", "f32", base=str(target_folder))
    return Checkpoint(folder / "drafter.gguf", weights, list(target_layer_ids))


def save_repeater(source, target):
    """Copy a model, and make it favour its last token. With a frequency penalty it then writes runs of a few."""
    shape = (SIZES["vocab_size"], WIDTH)
    table = np.random.default_rng(0).standard_normal(shape, np.float32)
    table[MASK] = 0
    tensors = {"token_embd.weight": ("f32", shape, 4 * table), "output.weight": ("f32", shape, 0.03 * table)}
    return edited_copy(source, target, tensors=tensors)


def _norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + _EPSILON) * weight


def _rotated(heads, positions):
    angles = positions[:, None, None] * _ROPE_BASE ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    first, second = np.split(heads, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _attention(own, context, x, window, n_skipped):
    both = np.vstack([context, x])
    positions = np.arange(len(both))
    q, k, v = (
        (rows @ own[f"self_attn.{name}_proj.weight"].T).reshape(len(rows), -1, HEAD_DIM)
        for name, rows in (("q", x), ("k", both), ("v", both))
    )
    q = _rotated(_norm(q, own["self_attn.q_norm.weight"]), positions[-BLOCK:])
    k = _rotated(_norm(k, own["self_attn.k_norm.weight"]), positions)
    k, v = (each.repeat(q.shape[1] // k.shape[1], axis=1) for each in (k, v))
    is_seen = (positions[-BLOCK:, None] - positions < window) & (positions >= n_skipped)
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD_DIM)) * is_seen
    heads = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    return heads.reshape(BLOCK, -1) @ own["self_attn.o_proj.weight"].T


def _mlp(own, x):
    gate = x @ own["mlp.gate_proj.weight"].T
    return (gate / (1 + np.exp(-gate)) * (x @ own["mlp.up_proj.weight"].T)) @ own["mlp.down_proj.weight"].T


def _convolutions(own, name, x):
    """Return the functions that DFlash2 applies before and after the half of a layer whose input is `x`."""
    if f"{name}.base_kernel" not in own:
        return np.asarray, np.asarray
    dynamic = (x @ own[f"{name}.kernel_projection.weight"].T).reshape(BLOCK, 2, N_TAPS, -1)
    kernels = own[f"{name}.base_kernel"] + dynamic.repeat(GROUP, -1)

    def convolve(side, rows):
        return sum(kernels[:, side, tap] * (np.eye(BLOCK, k=-tap) @ rows) for tap in range(N_TAPS))

    return lambda rows: convolve(0, rows), lambda rows: convolve(1, rows)


def reference_draft(checkpoint, model, tokens, n_skipped=0):
    """Return the guesses after `tokens` and their logits. The drafter does not see the first `n_skipped` tokens.

    `model` is the target in `transformers`.
    """
    import torch

    with torch.no_grad():
        inputs = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    taps = np.hstack([inputs[layer + 1][0].double().numpy() for layer in checkpoint.target_layer_ids])
    taps = taps.reshape(len(taps), len(checkpoint.target_layer_ids), -1, WIDTH).mean(2)  # Qwen 4 has several streams.
    weights = {name: values.astype(np.float64) for name, values in checkpoint.weights.items()}
    context = _norm(taps.reshape(len(taps), -1) @ weights["fc.weight"].T, weights["hidden_norm.weight"])

    x = model.get_input_embeddings().weight.double().numpy()[[tokens[-1], *[MASK] * (BLOCK - 1)]]
    for index, layer_type in enumerate(_LAYER_TYPES):
        own = {name.removeprefix(f"layers.{index}."): values for name, values in weights.items()}
        window = WINDOW if layer_type == "sliding_attention" else np.inf
        normalized = _norm(x, own["input_layernorm.weight"])
        before, after = _convolutions(own, "attention_conv", normalized)
        x = x + after(_attention(own, context, before(normalized), window, n_skipped))
        normalized = _norm(x, own["post_attention_layernorm.weight"])
        before, after = _convolutions(own, "mlp_conv", normalized)
        x = x + after(_mlp(own, before(normalized)))
    hidden = _norm(x, weights["norm.weight"])[1:]
    logits = hidden @ model.lm_head.weight.double().numpy().T
    if "candidate_selector.hidden_projection.weight" not in weights:
        return logits.argmax(1).tolist(), logits

    logits = _SOFTCAP * np.tanh(_LOGIT_SCALE * logits / _SOFTCAP)
    path = tokens[-1:]
    for row, gate in zip(logits, hidden @ weights["candidate_selector.hidden_projection.weight"].T, strict=True):
        candidates = np.argsort(-row)[:TOP_K]
        before = weights["candidate_selector.predecessor_codebook"][path[-1]] * gate
        scores = row[candidates] + weights["candidate_selector.successor_codebook"][candidates] @ before
        path.append(int(candidates[scores.argmax()]))
    return path[1:], logits

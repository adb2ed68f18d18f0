"""Compares a random model of each architecture with transformers and llama.cpp. `pytest -rP` prints the errors."""

import copy

import gguf
import numpy as np
import pytest
import torch

import gguf_io
import syclama
from syclama.models import ARCHITECTURES
from tests.support.families import DISPUTED, FAMILIES, RECENT, VARIANTS, WINDOW, make_family, save_family
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import PROSE, random_tokens, transformers_logits, worst_nmse

# These go far enough past the sliding window for a page to be evicted.
TOKENS = random_tokens(160)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS | DISPUTED)
def test_logits_match_transformers_and_llama_cpp(family, llama_cpp, name):
    path, reference = family(name)
    model = syclama.load(path)
    expected = transformers_logits(reference, TOKENS)
    context = model.context(len(TOKENS), "f32", "f32")
    at_once = worst_nmse(context.eval(TOKENS, all_logits=True), expected)
    context.truncate(0)
    one_by_one = worst_nmse(np.stack([context.eval([token]) for token in TOKENS]), expected)
    print(f"{name}: NMSE {at_once:.0e} in one batch, {one_by_one:.0e} token by token")
    assert max(at_once, one_by_one) <= 1e-5

    prompt = PROSE.read_text(encoding="utf-8")[:300]
    tokens, theirs = llama_cpp_logits(llama_cpp, path, prompt, "-c", "256", "-fa", "off")
    assert len(tokens) > 2 * WINDOW
    # With small batches, the first ones need no logits at all, and the final one needs only its last token's.
    ours = model.context(256, "f32", "f32", n_ubatch=40).eval(tokens)
    assert worst_nmse(ours, transformers_logits(reference, tokens)[-1]) <= 1e-5
    print(f"{name}: NMSE {worst_nmse(ours, theirs):.0e} from llama.cpp")
    assert (worst_nmse(ours, theirs) <= 1e-3) == (name not in DISPUTED)


def test_no_architecture_is_left_out():
    """Qwen3-VL has no class for text alone, and is compared in tests/syclama/vision/test_qwen3vl.py."""
    assert set(ARCHITECTURES) - {"llama", "bert", "qwen3vl", "qwen3vlmoe"} <= {*FAMILIES, *RECENT}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "nemotron_h_moe"])
def test_the_models_show_a_wrong_rope_window_or_sink(family, name):
    """Check that the random models are sensitive to such mistakes. Nemotron has no RoPE, window or sinks."""
    reference = family(name)[1]
    right = transformers_logits(reference, TOKENS)
    wrong = [transformers_logits(reference, TOKENS, [position + position // 50 for position in range(len(TOKENS))])]
    if getattr(reference.config, "sliding_window", None):
        wrong.append(transformers_logits(make_family(name, sliding_window=WINDOW + 1), TOKENS))
    if name == "gpt-oss":
        other = make_family(name)
        other.model.layers[1].self_attn.sinks -= 0.5
        wrong.append(transformers_logits(other, TOKENS))
    assert min(worst_nmse(logits, right) for logits in wrong) > 1e-3


@pytest.mark.parametrize("name", ["mistral3", "glm4moe", "deepseek2", "nemotron_h_moe"])
def test_unusual_layers_match_on_the_gpu_kernels(family, monkeypatch, name):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    path, reference = family(name)
    # With Mistral 3's scaled queries, the tiled kernel's FP16 alone takes up the limit. oneDNN has f32 on a CPU.
    attn = "fused" if name == "mistral3" else "auto"
    context = syclama.load(path).context(128, "f32", "f32", attn=attn)
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS[:70], [66, 69])])
    assert worst_nmse(logits, transformers_logits(reference, TOKENS[:70])) <= 1e-5


def logits_with_rounded_latents(reference, ggml_type):
    """Return the logits of transformers when the `gguf` package quantizes each latent and each key's RoPE part."""

    def rounded(values):
        return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), ggml_type), ggml_type))

    def round_rope_part(module, inputs, output):
        latent, rope_part = output.tensor_split([reference.config.kv_lora_rank], dim=-1)
        return torch.cat([latent, rounded(rope_part.contiguous())], dim=-1)

    model = copy.deepcopy(reference)
    for layer in model.model.layers:
        layer.self_attn.kv_a_proj_with_mqa.register_forward_hook(round_rope_part)
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda module, inputs, output: rounded(output))
    return transformers_logits(model, TOKENS)


@pytest.mark.parametrize(
    ("kernels", "attn", "cache"),
    [("", "auto", "q8_0"), ("", "chunked", "q8_0"), ("", "auto", "kv4"), ("gpu-16", "tiled", "q8_0")],
)
def test_a_latent_is_held_once_and_quantized(tmp_path, monkeypatch, kernels, attn, cache):
    """The model has only dense layers, because an error that tips the choice of an expert would be a large one."""
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    reference = save_family(tmp_path, "glm-flash", mlp_layer_types=["dense"] * 2, kv_lora_rank=512)
    gguf_io.convert(tmp_path, tmp_path / "model.gguf", "f32")
    kv_exact = 16 if attn == "auto" else 0
    context = syclama.load(tmp_path / "model.gguf").context(8192, cache, "f16", attn=attn, kv_exact=kv_exact)
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS, [156, 159])])
    expected = transformers_logits(reference, TOKENS)
    ggml_type = gguf.GGMLQuantizationType.Q4_0 if cache == "kv4" else gguf.GGMLQuantizationType.Q8_0
    ours = worst_nmse(logits, expected)
    theirs = worst_nmse(logits_with_rounded_latents(reference, ggml_type), expected)
    print(f"{cache}: NMSE {ours:.1e}, and {theirs:.1e} with ggml's rounding")
    # kv4 must be no worse than q4_0. Our q8_0 is ggml's after a rotation, and may not lose half a bit to it.
    assert ours <= (theirs if cache == "kv4" else 2 * theirs)
    assert context._memory_plan.kv_bytes < 2 * 8192 * 576 * 1.3
    assert {plan.path for plan in context.plans} >= {"split", attn} - {"auto"}

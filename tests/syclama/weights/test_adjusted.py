"""Compares LoRA adapters with the merged model, and the RoPE flags and metadata overrides with transformers."""

import copy

import numpy as np
import pytest

import syclama
from tests.support.families import make_family
from tests.support.llama_cpp import llama_cpp_logits, llama_cpp_quantize
from tests.support.models import random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(70)


def logits_of(path, **options):
    context = syclama.load(path, **options).context(256, "f32", "f32")
    return np.concatenate([context.eval(piece, all_logits=True) for piece in (TOKENS[:-1], TOKENS[-1:])])


@pytest.fixture
def adapt(family, cli, tmp_path):
    """`adapt(name)` returns a family's GGUF file, a random LoRA adapter for it, and the model with that merged in."""
    import peft
    import torch

    def make(name, seed=0, onto=None, scale=1, outtype="f32", **settings):
        path, reference = family(name)
        settings = {"r": 6, "lora_alpha": 4, "target_modules": "all-linear"} | settings
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(
            copy.deepcopy(onto or reference), peft.LoraConfig(**settings, init_lora_weights=False)
        )
        folder = tmp_path / str(seed)
        adapted.save_pretrained(folder)
        base = path.with_name(name.replace("phi3", "phi"))
        outcome = cli("convert", folder, "-o", folder / "lora.gguf", "--outtype", outtype, "--base", base)
        assert outcome.status == 0, outcome.err
        for key, weight in adapted.requires_grad_(False).named_parameters():
            weight *= scale if "lora_B" in key else 1
        return path, folder / "lora.gguf", adapted.merge_and_unload()

    return make


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", {"use_rslora": True, "rank_pattern": {"k_proj": 40}, "alpha_pattern": {"v_proj": 9}}),
        ("qwen35", {}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"]}),
        ("qwen3next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "v_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_gives_the_merged_models_logits(adapt, family, llama_cpp, name, settings):
    path, adapter, merged = adapt(name, **settings)
    expected = transformers_logits(merged, TOKENS)
    assert worst_nmse(logits_of(path, lora=adapter), expected) <= 1e-5
    assert worst_nmse(transformers_logits(family(name)[1], TOKENS), expected) > 1e-2
    tokens, theirs = llama_cpp_logits(llama_cpp, path, "It was a dark night " * 9, "-c", "256", "--lora", adapter)
    assert worst_nmse(theirs, transformers_logits(merged, tokens)[-1]) <= 1e-3


@pytest.mark.parametrize("streaming", [{}, {"op_offload_min_batch": 2}])
def test_an_adapter_follows_its_matrix_into_host_memory(adapt, streaming):
    path, adapter, merged = adapt("qwen2")
    with syclama.LLM(path, n_ctx=256, lora=adapter, override_tensor="attn_q|ffn_|token_embd=CPU", **streaming) as llm:
        logits = llm.model.context(256, "f32", "f32").eval(TOKENS, all_logits=True)
        host_tensors = llm.model.network.host.weights.matrix_tensors
    assert worst_nmse(logits, transformers_logits(merged, TOKENS)) <= 1e-5
    assert "blk.0.ffn_down.weight.lora_b" in [tensor.name for tensor in host_tensors]


def test_adapters_add_up_with_their_scales_and_leave_quantized_weights_alone(adapt, llama_cpp, tmp_path):
    path, first, merged = adapt("qwen3", scale=-0.5)
    _, second, merged = adapt("qwen3", 1, merged, target_modules=["v_proj", "down_proj"], outtype="f16")
    both = {"lora": second, "lora_scaled": {first: -0.5}}
    expected = transformers_logits(merged, TOKENS)
    assert worst_nmse(logits_of(path, **both), expected) <= 1e-5
    small = llama_cpp_quantize(llama_cpp, path, tmp_path / "small.gguf", "Q8_0")
    assert worst_nmse(logits_of(small, **both), expected) < 3 * worst_nmse(logits_of(small), logits_of(path))
    tensors = syclama.load(small, **both).network.weights.matrix_tensors
    assert {tensor.type for tensor in tensors if "lora" not in tensor.name} == {"q8_0"}


def test_an_adapter_applies_to_prefill_in_int8(adapt, llama_cpp, tmp_path):
    path, adapter, merged = adapt("qwen3")
    small = llama_cpp_quantize(llama_cpp, path, tmp_path / "small.gguf", "Q8_0")
    expected = transformers_logits(merged, TOKENS)

    def error_of(**options):
        context = syclama.load(small, **options).context(256, "f32", "f32", int8_prefill="on")
        logits = context.eval(TOKENS, all_logits=True)
        assert [use.used for use in context.int8_uses if use.operation == "matmul"] == [True]
        return worst_nmse(logits, expected)

    assert 20 * error_of(lora=adapter) < error_of()


def test_the_commands_take_adapters_and_a_prompt_cache_knows_them(adapt, family, cli, tmp_path):
    path, adapter, _ = adapt("qwen2")
    run = "run", "-m", path, "-p", "It was a dark night", "-n", 8, "--temp", 0
    outs = [
        cli(*run, *flags).out
        for flags in (["--lora", adapter], ["--lora-scaled", f"{adapter}:1"], ["--lora-scaled", adapter, 0], [])
    ]
    assert outs[0] == outs[1] != outs[2] == outs[3]
    run += "--prompt-cache", tmp_path / "cache"
    assert cli(*run, "--lora", adapter).status == 0
    assert "restored" in cli(*run, "--lora", adapter).err
    for other in (
        [],
        ["--lora-scaled", adapter, 2],
        ["--lora", adapter, "--rope-freq-base", 9],
        ["--lora", adapter, "--override-kv", "general.name=str:x"],
    ):
        assert "belongs to another model" in cli(*run, *other).err
    for flags, message in (
        (["-m", family("qwen3")[0], "--lora", adapter], "for the architecture qwen2"),
        (["-m", path, "--lora", path], "not a LoRA adapter"),
        (["-m", adapter], "give it with --lora"),
        (["-m", path, "--lora-scaled", adapter], "is not FILE:SCALE"),
        (["-m", path, "--override-kv", "a=b"], "is not KEY=TYPE:VALUE"),
        (["-m", path, "--override-kv", "qwen2.block_count=str:2"], "should be an integer"),
        (["-m", path, "--override-kv", "llama.rope.freq_base=float:77"], "its keys start with 'qwen2.'"),
    ):
        outcome = cli("run", "-p", "a", *flags)
        assert outcome.status and message in outcome.err


@pytest.mark.parametrize(
    ("options", "theirs", "flags"),
    [
        (
            {"rope_scale": 4, "rope_freq_base": 500},
            {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
            "--rope-scale 4 --rope-freq-base 500",
        ),
        (
            {"rope_scaling": "YaRN", "rope_scale": 32, "yarn_orig_ctx": 64},
            {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4},
            "--rope-scaling yarn --rope-scale 32 --yarn-orig-ctx 64",
        ),
        (
            {"override_kv": {"qwen2.rope.freq_base": 77}},
            {"rope_theta": 77.0},
            "--override-kv qwen2.rope.freq_base=float:77",
        ),
    ],
)
def test_rope_can_be_changed_as_in_llama_cpp(family, llama_cpp, options, theirs, flags):
    path = family("qwen2")[0]
    reference = make_family("qwen2", rope_parameters=theirs)
    assert worst_nmse(logits_of(path, **options), transformers_logits(reference, TOKENS)) <= 1e-5
    tokens, logits = llama_cpp_logits(llama_cpp, path, "It was a dark night " * 9, "-c", "256", *flags.split())
    assert worst_nmse(logits, transformers_logits(reference, tokens)[-1]) <= 1e-3
    assert syclama.load(path, **options).n_ctx_train == {4: 4096, 32: 2048, None: 1024}[options.get("rope_scale")]

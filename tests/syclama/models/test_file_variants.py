"""Checks the other ways in which checkpoints and GGUF files hold the same model, such as with fused tensors."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import safetensors.numpy

import gguf_io
import syclama
from tests.support.families import make_family
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(60)


def logits_of(path):
    return syclama.load(path).context(len(TOKENS), "f32", "f32").eval(TOKENS, all_logits=True)


def floats(tensor):
    return tensor.data.view(np.float32).reshape(tensor.shape)


def entry(values):
    """Return an f32 tensor in the form that `edited_copy` takes."""
    return "f32", values.shape, np.ascontiguousarray(values, np.float32)


def rewritten(source, folder, config, weights):
    """Convert a checkpoint after passing its configuration and its tensors through these functions."""
    (folder / "config.json").write_text(json.dumps(config(json.loads((source / "config.json").read_text()))))
    stored = weights(safetensors.numpy.load_file(source / "model.safetensors"))
    safetensors.numpy.save_file(
        {name: np.array(values) for name, values in stored.items()}, folder / "model.safetensors"
    )
    gguf_io.convert(folder, folder / "model.gguf", "f32")
    return folder / "model.gguf"


def test_fused_tensors_scales_and_an_mtp_block(family, tmp_path):
    path, reference = family("qwen35moe")
    tensors = gguf_io.read(path).tensors
    changes = {}
    for fused, *parts in [
        ("blk.0.attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("blk.0.ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ("blk.1.attn_qkv", "attn_q", "attn_k", "attn_v"),
        ("blk.1.ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"),
    ]:
        names = [f"{fused[:6]}{part}.weight" for part in parts]
        changes |= dict.fromkeys(names)
        changes[f"{fused}.weight"] = entry(np.concatenate([floats(tensors[name]) for name in names], axis=-2))
    changes["blk.2.ssm_out.weight"] = entry(floats(tensors["blk.2.ssm_out.weight"]) / 4)
    changes |= {"blk.2.ssm_out.scale": entry(np.full(1, 4)), "blk.2.ssm_out.input_scale": entry(np.full(1, 9))}
    changes["blk.3.nextn.enorm.weight"] = entry(np.ones(256))
    metadata = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    edited = edited_copy(
        path, tmp_path / "fused.gguf", metadata | {"qwen35moe.attention.recurrent_layers": None}, changes
    )
    assert worst_nmse(logits_of(edited), transformers_logits(reference, TOKENS)) <= 1e-5


def test_qwen_from_ollamas_store_runs_as_text(family, tmp_path):
    path, reference = family("qwen35")
    tensors = gguf_io.read(path).tensors
    changes = {"v.blk.0.attn_q.weight": entry(np.ones((2, 2)))}
    changes["mtp.layers.0.mlp.up_proj.weight"] = entry(np.ones((2, 2)))
    for name in ("blk.0.ssm_dt", "blk.2.ssm_dt"):
        changes |= {f"{name}.bias": None, name: entry(floats(tensors[f"{name}.bias"]))}
    keys = {"attention.head_count_kv": [0, 2, 0], "ssm.v_head_reordered": True, "attention.recurrent_layers": None}
    keys |= {"full_attention_interval": None, "attention.head_count": [4, 4, 4]}
    edited = edited_copy(path, tmp_path / "sha256-1f", {f"qwen35.{key}": v for key, v in keys.items()}, changes)
    assert worst_nmse(logits_of(edited), transformers_logits(reference, TOKENS)) <= 1e-5


@pytest.mark.parametrize("name", ["qwen3next", "deepseek2"])
def test_older_files_with_the_checkpoints_own_fused_tensors(family, tmp_path, name):
    path, reference = family(name)
    changes = {}
    keys = {}
    for index, layer in enumerate(reference.model.layers):
        if name == "deepseek2":
            changes |= {f"blk.{index}.attn_{side}_b.weight": None for side in "kv"}
            changes[f"blk.{index}.attn_kv_b.weight"] = entry(layer.self_attn.kv_b_proj.weight.numpy())
            keys = {"key_length": 96, "value_length": 96, "key_length_mla": None, "value_length_mla": None}
        elif index != 1:
            changes |= {f"blk.{index}.attn_{part}.weight": None for part in ("qkv", "gate")}
            changes[f"blk.{index}.ssm_in.weight"] = entry(layer.linear_attn.in_proj_qkvz.weight.numpy())
    edited = edited_copy(path, tmp_path / "old.gguf", {f"{name}.attention.{k}": v for k, v in keys.items()}, changes)
    assert worst_nmse(logits_of(edited), transformers_logits(reference, TOKENS)) <= 1e-5


def test_a_file_split_by_llama_cpp_runs(family, llama_cpp, tmp_path):
    path = family("qwen2")[0]
    command = [llama_cpp("llama-gguf-split"), "--split-max-tensors", "9", path, tmp_path / "model"]
    subprocess.run(command, check=True, capture_output=True)
    assert np.array_equal(logits_of(tmp_path / "model-00001-of-00003.gguf"), logits_of(path))


@pytest.mark.parametrize(
    ("name", "layers", "dropped"),
    [
        ("gemma2", 46, ["attention.scale", "attention.sliding_window_pattern"]),
        ("gpt-oss-ramp", 2, ["rope.scaling.yarn_truncate", "attention.sliding_window_pattern"]),
    ],
)
def test_defaults_replace_the_keys_that_llama_cpp_does_not_write(tmp_path, name, layers, dropped):
    sizes = {"num_hidden_layers": layers, "hidden_size": 64, "intermediate_size": 32, "query_pre_attn_scalar": 16}
    reference = make_family(name, **sizes)
    reference.save_pretrained(tmp_path)
    path = tmp_path / "model.gguf"
    gguf_io.convert(tmp_path, path, "f32")
    edited = edited_copy(path, tmp_path / "less.gguf", {f"{name.removesuffix('-ramp')}.{key}": None for key in dropped})
    assert worst_nmse(logits_of(edited), transformers_logits(reference, TOKENS)) <= 1e-5


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("gemma3", "language_model.model."), ("gemma4", "model.language_model."), ("qwen35", "model.language_model.")],
)
def test_the_language_model_of_a_multimodal_checkpoint_converts(family, tmp_path, name, prefix):
    path = family(name)[0]

    def nested(config):
        return {
            "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
            "text_config": config,
        }

    def with_vision_tensors(weights):
        extra = {"qwen35": "mtp.fc.weight", "gemma4": f"{prefix}layers.3.self_attn.k_proj.weight"}
        others = dict.fromkeys(
            ("model.visual.proj", "vision_tower.x", extra.get(name, "multi_modal_projector.x")), np.int8([1])
        )
        return {key.replace("model.", prefix, 1): values for key, values in weights.items()} | others

    converted = rewritten(path.with_suffix(""), tmp_path, nested, with_vision_tensors)
    assert np.array_equal(logits_of(converted), logits_of(path))


def test_gpt_oss_keeps_its_published_mxfp4_blocks(family, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    packed = {}

    def quantized(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = weights.pop(name).shape
            packed[f"{name}_blocks"] = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
            packed[f"{name}_scales"] = rng.integers(118, 125, (experts, rows, columns // 32), np.uint8)
        return weights | packed

    source = family("gpt-oss")[0].with_suffix("")
    marked = {"quantization_config": {"quant_method": "mxfp4"}}
    tensors = gguf_io.read(rewritten(source, tmp_path, lambda config: config | marked, quantized)).tensors
    for name, part, rows in (
        ("gate", "gate_up", np.s_[::2]),
        ("up", "gate_up", np.s_[1::2]),
        ("down", "down", np.s_[:]),
    ):
        stored = (
            torch.from_numpy(packed[f"model.layers.1.mlp.experts.{part}_proj_{half}"]) for half in ("blocks", "scales")
        )
        expected = convert_moe_packed_tensors(*stored, dtype=torch.float32).numpy().swapaxes(1, 2)[:, rows]
        found = gguf.dequantize(tensors[f"blk.1.ffn_{name}_exps.weight"].data, gguf.GGMLQuantizationType.MXFP4)
        assert np.array_equal(found.reshape(expected.shape), expected)


def test_suppressed_tokens_are_never_generated(tiny, tmp_path):
    def first_token(path):
        return next(syclama.load(path).context(16).generate([5, 6], temperature=0))

    favourite = first_token(tiny.path)
    edited = edited_copy(tiny.path, tmp_path / "edited.gguf", {"tokenizer.ggml.suppress_tokens": [favourite]})
    assert first_token(edited) != favourite


@pytest.mark.parametrize(
    ("name", "key", "value", "fault"),
    [
        ("qwen3moe", "qwen3moe.expert_used_count", 7, "cannot go to 7 of 6 experts"),
        ("qwen3moe", "qwen3moe.expert_count", 5, r"has shape \(6, 256\)"),
        ("qwen35", "qwen35.ssm.state_size", 24, "multiples of 16"),
        ("qwen35", "qwen35.nextn_predict_layers", 3, "3 of its 3 blocks"),
        ("qwen35", "prism.hadamard.version", 1, "Hadamard rotation"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 4, "layer 0 has no cache"),
        ("gemma4", "gemma4.feed_forward_length", [256], "for each of the 4 layers"),
        ("gemma4", "gemma4.attention.head_count_kv", [2, 0, 2, 2], "is 0 for layer 1"),
    ],
)
def test_impossible_metadata_is_named(family, tmp_path, name, key, value, fault):
    with pytest.raises(syclama.Error, match=fault):
        syclama.load(edited_copy(family(name)[0], tmp_path / "edited.gguf", {key: value}))

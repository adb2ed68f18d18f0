"""Tests the conversion of Hugging Face checkpoints to GGUF, against `transformers`, ggml and llama.cpp."""

import json
import shutil
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from gguf_io import FileError, convert, read
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import save_tiny_llama, transformers_logits
from tests.support.vocabularies import SAMPLES, VOCAB_SIZE, save_tokenizer

PROMPT = SAMPLES["prose"][:240]
SMOLLM3 = {"architectures": ["SmolLM3ForCausalLM"]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = save_tiny_llama(folder, vocab_size=VOCAB_SIZE, rope_theta=5000.0)
    save_tokenizer(folder, "llama-bpe")
    return folder, model


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "checkpoint")


def converted(folder, outtype="f32"):
    convert(folder, folder.parent / "model.gguf", outtype)
    return read(folder.parent / "model.gguf")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path)


def assert_refused(folder, message, outtype="f16"):
    with pytest.raises(FileError, match=message) as raised:
        converted(folder, outtype)
    assert str(raised.value).startswith(str(folder))
    assert list(folder.parent.iterdir()) == [folder]


def nmse(found, expected):
    return np.square(found - expected).sum() / np.square(expected).sum()


def test_llama_cpp_agrees_with_transformers_on_smollm(llama_cpp, smollm_folder, smollm_gguf):
    import torch
    import transformers

    tokens, logits = llama_cpp_logits(llama_cpp, smollm_gguf("f16"), PROMPT, "-c", "256")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    assert nmse(logits, transformers_logits(model, tokens)[-1]) < 1e-5


@pytest.mark.parametrize(
    ("outtype", "bound"), [("f32", 1e-4), ("f16", 1e-4), ("bf16", 2e-3), ("q8_0", 1e-2), ("q4_0", 0.4)]
)
def test_llama_cpp_agrees_with_transformers_on_each_type(llama_cpp, original, folder, outtype, bound):
    tokens, logits = llama_cpp_logits(llama_cpp, converted(folder, outtype).path, PROMPT)
    assert nmse(logits, transformers_logits(original[1], tokens)[-1]) < bound


def test_the_tiny_model_shows_a_wrong_rope(tiny_llama):
    right, wrong = (transformers_logits(tiny_llama(rope_theta=base)[1], range(64)) for base in (10000.0, 12000.0))
    assert nmse(wrong, right) > 0.01


@pytest.mark.parametrize("outtype", ["F32", "f16", "Bf16", "Q8_0", "q4_0"])
@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_values_are_ggmls(original, folder, stored, outtype):
    edit_weights(folder, lambda weights: {name: values.astype(stored) for name, values in weights.items()})
    tensors = converted(folder, outtype).tensors
    source = original[1].lm_head.weight.numpy().astype(stored).astype(np.float32)
    expected = gguf.quantize(source, gguf.GGMLQuantizationType[outtype.upper()])
    assert tensors["output.weight"].data.tobytes() == expected.tobytes()
    assert {(len(tensor.shape), tensor.type) for tensor in tensors.values()} == {(1, "f32"), (2, outtype.lower())}


def test_tied_model_with_no_tokenizer_and_ragged_rows(tiny_llama):
    file = read(tiny_llama("q8_0", tie_word_embeddings=True, intermediate_size=80)[0])
    assert "output.weight" not in file.tensors
    assert (file.metadata["tokenizer.ggml.model"], file.metadata["llama.vocab_size"]) == ("none", 320)
    assert (file.tensors["blk.0.ffn_up.weight"].type, file.tensors["blk.0.ffn_down.weight"].type) == ("q8_0", "f16")


def test_other_spellings_give_the_same_file(original, folder):
    expected = converted(folder).path.read_bytes()
    (folder / "model.safetensors").unlink()
    original[1].save_pretrained(folder, max_shard_size="500KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    edit_json(folder / "config.json", rope_parameters=None, rope_scaling=None, rope_theta=5000)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert converted(folder).path.read_bytes() == expected


def test_smollm_special_tokens_and_template(smollm_folder, smollm_gguf):
    metadata = read(smollm_gguf("f16")).metadata
    expected = {"pre": "smollm", "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_bos_token": False}
    assert {key: metadata[f"tokenizer.ggml.{key}"] for key in expected} == expected
    options = json.loads((smollm_folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    assert metadata["tokenizer.chat_template"] == options["chat_template"]


def test_further_end_tokens_and_templates(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    metadata = converted(folder).metadata
    assert metadata["tokenizer.ggml.eot_token_id"] == 7
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert converted(folder).metadata["tokenizer.chat_template"] == "one\ntwo"


def test_sampling_defaults_are_those_that_llama_cpps_converter_writes(folder):
    numbers = {"temperature": 1, "top_p": 0.95, "min_p": 0.0, "xtc_probability": 0.5, "xtc_threshold": 0.1}
    numbers |= {"penalty_repeat": 1.1, "mirostat_tau": 4.0, "mirostat_eta": 0.2}
    others = {"top_k": 20, "penalty_last_n": -1, "mirostat": 2, "sequence": "top_k;temperature", "num_beams": 4}
    edit_json(folder / "generation_config.json", **numbers, **others)
    writer = gguf.GGUFWriter(None, "llama")
    gguf.Metadata.load(model_path=folder).set_gguf_meta_model(writer)
    expected = {key: field for key, field in writer.kv_data[0].items() if key.startswith("general.sampling.")}
    assert len(expected) == 12
    fields = gguf.GGUFReader(converted(folder).path).fields
    assert {key for key in fields if key.startswith("general.sampling.")} == expected.keys()
    for key, field in expected.items():
        assert fields[key].types == [field.type]
        assert fields[key].contents() == pytest.approx(field.value)


def test_a_sampling_default_that_is_null_is_left_out(folder):
    edit_json(folder / "generation_config.json", temperature=None, top_k=40.0)
    metadata = converted(folder).metadata
    assert {key: metadata[key] for key in metadata if ".sampling." in key} == {"general.sampling.top_k": 40}


@pytest.mark.parametrize("changes", [{"temperature": "hot"}, {"top_p": float("nan")}, {"top_k": 0.5}, {"top_k": 2**31}])
def test_a_sampling_default_that_gguf_cannot_hold_is_refused(folder, changes):
    edit_json(folder / "generation_config.json", **changes)
    assert_refused(folder, f"generation_config.json: {next(iter(changes))} is")


def test_progress_and_memory(tmp_path):
    save_tiny_llama(tmp_path, num_hidden_layers=12)
    reports = []
    tracemalloc.start()
    try:
        convert(tmp_path, tmp_path / "model.gguf", "f32", lambda *report: reports.append(report))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    total = sum(tensor.nbytes for tensor in read(tmp_path / "model.gguf").tensors.values())
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == (("Converting to f32", 0, total), ("Converting to f32", total, total))
    assert peak < total / 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel; .* LlamaForCausalLM"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE scaling dynamic does not convert"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["Qwen2ForCausalLM"], "use_sliding_window": True}, "use_sliding_window"),
        (SMOLLM3 | {"use_sliding_window": True}, "use_sliding_window"),
        (SMOLLM3 | {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention in layer_types"),
        (SMOLLM3 | {"no_rope_layers": [1, 0]}, r"no_rope_layers is \[1, 0\]"),
        (SMOLLM3 | {"no_rope_layer_interval": 2}, "no_rope_layer_interval is 2"),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "norm_topk_prob"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "128"}, "should be an integer"),
        ({"num_attention_heads": 0}, "should be between 1 and"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"rms_norm_eps": float("nan")}, "a positive number"),
        ({"intermediate_size": 64}, r"has shape \(256, 128\)"),
        ({"num_hidden_layers": 2**31 - 1}, r"layers\.2\..* is missing"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* has no place"),
        ({"vocab_size": 100}, "only 100 embeddings"),
        ({"vocab_size": 2**30}, "at most"),
    ],
)
def test_refused_configurations(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize("changes", [{"pre_tokenizer": {"type": "Whitespace"}}, {"normalizer": {"type": "Lowercase"}}])
def test_unknown_pre_tokenizers_are_refused(folder, changes):
    edit_json(folder / "tokenizer.json", **changes)
    assert_refused(folder, "pre-tokenizer is not one of")


@pytest.mark.parametrize("scheme", ["first", "never"])
def test_sentencepiece_in_its_newer_spelling(folder, scheme):
    save_tokenizer(folder, "sentencepiece")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    edit_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer=metaspace)
    assert converted(folder).metadata["tokenizer.ggml.add_space_prefix"] == (scheme == "first")


def test_a_merge_with_no_token_is_refused_quietly(folder, capfd):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}
    edit_json(folder / "tokenizer.json", model=model)
    assert_refused(folder, "not a valid tokenizer")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [None, b"", b"[]", b"\xff\xfe{", "half"])
def test_damaged_files_are_named(folder, name, damage):
    path = folder / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if damage == "half" else damage)
    assert_refused(folder, name)


@pytest.mark.parametrize(
    ("values", "outtype", "message"),
    [
        (np.float32("nan"), "f32", "NaNs"),
        (np.float32(1e5), "f16", "too large for f16"),
        (np.float32(1e9), "q8_0", "too large for q8_0"),
        (np.int8(1), "f16", "is I8"),
    ],
)
def test_refused_weights(folder, values, outtype, message):
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": np.full((VOCAB_SIZE, 128), values)})
    assert_refused(folder, message, outtype)


def test_bad_arguments(folder, tmp_path):
    output = tmp_path / "model.gguf"
    weights = folder / "model.safetensors"
    for arguments, message in [
        ((folder, output, "q4_k"), "choose from f32, f16, bf16, q8_0, q4_0"),
        ((tmp_path / "absent", output, "f16"), "no such folder"),
        ((weights, output, "f16"), "this is a file"),
        ((folder, tmp_path / "absent" / "model.gguf", "f16"), "there is no folder"),
        ((folder, weights, "f16"), "part of the model"),
    ]:
        with pytest.raises(FileError, match=message):
            convert(*arguments)
    assert "lm_head.weight" in safetensors.numpy.load_file(weights)

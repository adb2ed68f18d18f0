"""Compares random Qwen 4 models with transformers. `pytest -rP` prints the errors."""

import json

import numpy as np
import pytest
import torch

import gguf_io
import syclama
from syclama.runtime import pipeline
from syclama.runtime.first_run.trial import Passed
from syclama.weights.derived import dequantize
from tests.support.drafting import EXACT, watch_guesses, with_fixed_drafts
from tests.support.families import RECENT, make_family
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse
from tests.support.qwen4_head import head_logits, save_with_head
from tests.syclama.runtime.test_first_run_check import Q8_0, loaded_plan, new_card, trial_of

TOKENS = random_tokens(160)
# llama.cpp's converter writes each of these tensors in place of its two parts.
MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@pytest.fixture(params=["", pytest.param("gpu-no-xmx", marks=pytest.mark.exhaustive)])
def kernels(request, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", request.param)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return save_with_head(tmp_path_factory.mktemp("head"), "qwen4exp")


@pytest.mark.parametrize("name", RECENT)
def test_logits_match_transformers(family, kernels, name):
    path, reference = family(name)
    expected = transformers_logits(reference, TOKENS)
    context = syclama.load(path).context(len(TOKENS), "f32", "f32")
    at_once = worst_nmse(context.eval(TOKENS, all_logits=True), expected)
    context.truncate(0)
    one_by_one = worst_nmse(np.stack([context.eval([token]) for token in TOKENS]), expected)
    print(f"{name}: NMSE {at_once:.0e} in one batch, {one_by_one:.0e} token by token")
    assert max(at_once, one_by_one) <= 1e-5


@pytest.mark.parametrize("change", [{"indexer_budget": 1024}, {"output_gate_type": "silu"}])
def test_the_model_shows_dense_attention_or_a_wrong_gate(family, change):
    right = transformers_logits(family("qwen4exp")[1], TOKENS)
    assert worst_nmse(transformers_logits(make_family("qwen4exp", **change), TOKENS), right) > 1e-3


def test_a_file_in_llama_cpps_form_gives_the_same_logits(family, tmp_path):
    """It has merged tensors, and does not name the delta-net's gate."""
    path, reference = family("qwen4exp")
    tensors = gguf_io.read(path).tensors
    changes = {}
    for layer in range(reference.config.num_hidden_layers):
        for merged, parts in MERGED.items():
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            if names[0] in tensors:
                values = np.vstack([dequantize(tensors[name]) for name in names])
                changes |= dict.fromkeys(names) | {f"blk.{layer}.{merged}.weight": ("f32", values.shape, values)}
    edited = edited_copy(path, tmp_path / "merged.gguf", {"qwen4exp.ssm.output_gate": None}, changes)
    # With small batches, the first ones need no logits at all, and the final one needs only its last token's.
    logits = syclama.load(edited).context(256, "f32", "f32", n_ubatch=48).eval(TOKENS)
    assert worst_nmse(logits, transformers_logits(reference, TOKENS)[-1]) <= 1e-5


@pytest.mark.parametrize(
    "placement",
    [
        {"device": "cpu,cpu", "tensor_split": "1,2"},
        {"n_gpu_layers": 1, "op_offload_min_batch": 1000},
        {"n_gpu_layers": 1, "op_offload_min_batch": 9},
        {"override_tensor": "hc_|exps=CPU", "op_offload_min_batch": 1000},
    ],
    ids=["two cards", "offloaded", "streamed", "single tensors"],
)
def test_the_streams_pass_between_devices(family, monkeypatch, placement):
    monkeypatch.setattr(pipeline, "PART_ROWS", 8)
    path, reference = family("qwen4exp")
    context = syclama.load(path, **placement).context(256, "f32", "f32", n_ubatch=64)
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS[:70], [66, 69])])
    assert worst_nmse(logits, transformers_logits(reference, TOKENS[:70])) <= 1e-5
    assert len(context._executor.runners) == 2
    assert bool(context._executor.n_streamed_batches) == (placement.get("op_offload_min_batch") == 9)


def test_the_heads_guesses_are_transformers(with_head, kernels):
    path, reference, head = with_head
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, n_ubatch=64, draft_max=3))
    drafts = watch_guesses(llm)
    reply = llm.complete(TOKENS, max_tokens=8)
    for text, rows in (drafts[0], drafts[3]):
        assert len(rows) == 3 and worst_nmse(np.stack(rows), np.stack(head_logits(reference, head, text, 3))) <= 1e-5
    expected = transformers_logits(reference, TOKENS + reply.tokens[:-1])[len(TOKENS) - 1 :]
    assert reply.tokens == expected.argmax(axis=1).tolist()


def test_an_embedding_shares_a_batch_with_drafts(with_head):
    """The head needs the streams of its sequence, and the embedding what they collapse to."""
    path, reference, head = with_head
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, draft_max=2, n_parallel=2, pooling="mean"))
    drafts = watch_guesses(llm)
    stream = llm.complete(TOKENS[:40], max_tokens=8, stream=True)
    next(stream)
    n_earlier = len(drafts)
    embedding = llm.embed([TOKENS[40:90]], normalize=False)
    list(stream)
    with torch.no_grad():
        expected = reference.model(torch.tensor([TOKENS[40:90]])).last_hidden_state.mean(1).numpy()
    assert worst_nmse(embedding, expected) <= 1e-5
    text, rows = drafts[n_earlier + 1]
    assert worst_nmse(rows[0], head_logits(reference, head, text, 1)[0]) <= 1e-5


@pytest.mark.exhaustive
def test_the_first_run_check_compares_the_streams_of_the_model_and_its_head(with_head, tmp_path):
    gguf_io.convert(with_head[0].parent, tmp_path / "model.gguf", "q8_0")
    card = new_card()
    plan = loaded_plan(card, tmp_path / "model.gguf", n_ctx=256, n_ubatch=16, draft_max=2, **Q8_0)
    assert plan.head
    outcome = trial_of(card, plan)
    assert isinstance(outcome, Passed) and outcome.worst_excess < 0.5


def test_a_missing_block_size_can_be_given(family, tmp_path):
    path, reference = family("qwen4")
    key = "qwen4.attention.compress_ratios"
    edited = edited_copy(path, tmp_path / "zeros.gguf", {key: np.zeros(4, np.int32)})
    with pytest.raises(syclama.Error, match=f"--override-kv {key}=int:4"):
        syclama.load(edited)
    logits = syclama.load(edited, override_kv={key: 4}).context(len(TOKENS), "f32", "f32").eval(TOKENS)
    assert worst_nmse(logits, transformers_logits(reference, TOKENS)[-1]) <= 1e-5


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("hyper_connection.count", 1, "needs at least 2"), ("ssm.output_gate", "tanh", "must be sigmoid or silu")],
)
def test_a_bad_file_is_refused(family, tmp_path, key, value, message):
    path = edited_copy(family("qwen4")[0], tmp_path / "bad.gguf", {f"qwen4.{key}": value})
    with pytest.raises(syclama.Error, match=message):
        syclama.load(path)


@pytest.mark.parametrize(
    "change", [{"hc_count": 1}, {"output_gate_type": "gelu"}, {"indexer_budget": 30}, {"indexer_kv_heads": 2}]
)
def test_a_bad_configuration_does_not_convert(family, tmp_path, change):
    config = json.loads((family("qwen4")[0].with_suffix("") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(gguf_io.FileError, match=next(iter(change))):
        gguf_io.convert(tmp_path, tmp_path / "model.gguf", "f32")

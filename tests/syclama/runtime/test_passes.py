"""A forward pass takes tokens or embeddings, and a few padded graphs serve batches of all sizes."""

import random

import numpy as np
import pytest
import torch

import syclama
from syclama.model import open_model
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.batch import Input, RowCounts, max_padded_sequences
from syclama.runtime.graph_builder import GraphBuilder
from syclama.runtime.prompt import EmbeddingSpan
from syclama.runtime.settings import ContextSettings
from tests.support.families import make_family
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse


def executor_for(path, n_ubatch=64, attn="auto", **placement):
    model = open_model(path, Placement.from_options(PlacementOptions(**placement)))
    settings = ContextSettings.parse(n_ctx=2048, type_k="f32", type_v="f32", n_ubatch=n_ubatch, attn=attn, n_slots=8)
    return model.new_executor(model.plan_memory(settings))


@pytest.mark.parametrize(("name", "layers"), [("qwen35", None), ("gemma3", None), ("gemma3", 2)])
def test_embeddings_in_and_hidden_states_out(family, name, layers):
    path, reference = family(name)
    executor = executor_for(path, n_gpu_layers=layers)
    tokens = random_tokens(20)
    embeddings = np.random.default_rng(0).standard_normal((17, 256), np.float32)
    with torch.no_grad():
        given = {"input_ids": torch.tensor([tokens])}, {"inputs_embeds": torch.from_numpy(embeddings)[None]}
        results = [reference(**each, output_hidden_states=True) for each in given]
    expected_logits = np.concatenate([result.logits[0, -3:] for result in results])
    expected_hidden = np.concatenate([result.hidden_states[-1][0, -3:] for result in results])

    for number, (wants_logits, wants_hidden) in enumerate([(True, True), (False, True), (True, False)]):
        logits = np.full((6, 1280), np.nan, np.float32)
        hidden = np.full((6, 256), np.nan, np.float32)
        batch = [
            Input(tokens, range(20), 3, ("tokens", number)),
            Input([0] * 17, range(17), 3, ("rows", number), spans=[EmbeddingSpan(0, embeddings)]),
        ]
        executor.forward(batch, logits if wants_logits else None, hidden if wants_hidden else None)
        if wants_logits:
            assert worst_nmse(logits, expected_logits) < 1e-8
        if wants_hidden:
            assert worst_nmse(hidden, expected_hidden) < 1e-8


def test_fillers_bring_any_batch_to_round_sizes_that_fit():
    draw = random.Random(0)
    for _ in range(3000):
        counts = {
            seq: draw.choice((1, 1, 1, draw.randint(1, 9), draw.randint(1, 90))) for seq in range(draw.randint(1, 40))
        }
        counts = dict.fromkeys(counts, 1) if draw.random() < 0.2 else counts
        most = sum(counts.values()) + draw.choice((0, 1, 5, 500))
        _, fillers, (n_rows, n_sequences, longest) = RowCounts.padded(counts, most)
        rows = [*counts.values(), *fillers]
        assert (sum(rows), len(rows)) == (n_rows, n_sequences) and max(rows) <= longest <= n_rows <= most
        assert n_sequences <= max_padded_sequences(len(counts)) and sum(fillers) <= max(3, n_rows // 8)


@pytest.mark.parametrize(
    ("name", "kernels", "attn"),
    [
        ("qwen35moe", "cpu", "auto"),
        ("gemma4", "cpu", "auto"),
        ("gpt-oss", "cpu", "chunked"),
        ("qwen35moe", "gpu-16", "auto"),
        ("qwen35moe", "gpu-plain", "auto"),
        ("gemma4", "gpu-plain", "auto"),
    ],
)
def test_padded_batches_give_each_sequence_its_own_logits(family, monkeypatch, tmp_path, name, kernels, attn):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    path, reference = family(name)
    if kernels == "gpu-16":
        # Attention in FP16 can tip a near tie between experts. There is no tie when every token takes all six.
        path = edited_copy(path, tmp_path / "all-experts.gguf", {f"{name}.expert_used_count": 6})
        reference = make_family(name, num_experts_per_tok=6)
    executor = executor_for(path, attn=attn, device="cpu")
    texts = [random_tokens(60, seed) for seed in range(5)]
    expected = [transformers_logits(reference, text) for text in texts]
    for counts in ((35,), (1, 2, 3), (1, 1, 1, 1, 1), (2, 33, 1, 1)):
        starts = [executor.cache.length(seq) for seq in range(len(counts))]
        spans = [range(start, start + count) for start, count in zip(starts, counts, strict=True)]
        batch = [
            Input(texts[seq][span.start : span.stop], span, min(len(span), 2), seq) for seq, span in enumerate(spans)
        ]
        logits = np.full((sum(each.n_logits for each in batch), 1280), np.nan, np.float32)
        executor.forward(batch, logits)
        right = np.concatenate([expected[seq][span[-2:]] for seq, span in enumerate(spans)])
        # FP16 rounds Q and K by 2^-11 at the most, and scores spread by 3, which makes 2 * (3 * 2^-11)^2 = 4e-6.
        assert worst_nmse(logits, right) <= 1e-5


def test_a_busy_server_soon_needs_no_new_graphs(tiny, monkeypatch):
    passes = []  # Each entry has the row counts of one batch.
    built_at = []  # Each entry is the number of batches that had run when a graph was built.
    build = GraphBuilder.layers

    def count_and_build(*arguments):
        built_at.append(len(passes))
        return build(*arguments)

    with syclama.LLM(tiny.model, n_parallel=8, temperature=0, ignore_eos=True) as llm:
        monkeypatch.setattr(GraphBuilder, "layers", count_and_build)
        forward = llm._engine.executor.forward

        def count_and_forward(batch, *outputs):
            passes.append([len(each.tokens) for each in batch])
            forward(batch, *outputs)

        llm._engine.executor.forward = count_and_forward
        draw = random.Random(0)
        streams = []
        while len(passes) < 1500:
            if len(streams) < draw.randint(1, 8):
                prompt = random_tokens(draw.randint(1, 100), len(passes))
                streams.append(llm.complete(prompt, stream=True, max_tokens=draw.randint(2, 20)))
            streams = [stream for stream in streams if next(stream).finish_reason is None]
    new_mixes = set(map(tuple, passes[750:])) - set(map(tuple, passes[:750]))
    assert 4 * sum(at > 750 for at in built_at) < len(new_mixes)

"""Attention with an indexer, through all that is done with a cache. A query sees 32 keys and its open block."""

import json
from dataclasses import replace

import numpy as np
import pytest

import gguf_io
import syclama
from bench.speed.synthetic import describe
from sycl_backend import Error
from sycl_backend.generations import CARDS
from syclama.context import Context
from syclama.model import open_model
from syclama.models import declare_network
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime import pipeline
from syclama.runtime.batch import BatchShape, Input, RowCounts
from syclama.runtime.first_run.selection import count_wrong_rows, counts_around
from syclama.runtime.forward import GraphSizes
from syclama.runtime.kv_cache.host_store import HostCopy
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from syclama.weights.shard import Shard
from tests.support.drafting import EXACT, counters
from tests.support.families import make_family
from tests.support.models import random_tokens, transformers_logits, worst_nmse

NAME = "qwen4"
TOKENS = random_tokens(160)
OTHER = TOKENS[:70] + random_tokens(60, seed=1)
F32 = {"type_k": "f32", "type_v": "f32"}
MAX_DENSE_LENGTH = 35


@pytest.fixture(scope="module")
def expected(family):
    return transformers_logits(family(NAME)[1], TOKENS)


@pytest.fixture(scope="module")
def model(family):
    return syclama.load(family(NAME)[0])


def in_pieces(context, cuts):
    return np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS, cuts)])


def forward(executor, **tokens_by_sequence):
    """Run one batch, and return each sequence's logits."""
    batch = []
    for seq_id, tokens in tokens_by_sequence.items():
        start = executor.cache.length(seq_id)
        batch.append(Input(tokens, range(start, start + len(tokens)), len(tokens), seq_id))
    logits = np.empty((sum(each.n_logits for each in batch), executor.memory_plan.network.n_vocab), np.float32)
    executor.forward(batch, logits)
    return np.split(logits, np.cumsum([each.n_logits for each in batch])[:-1])


def test_batches_may_end_anywhere_and_are_dense_while_nothing_is_left_out(model, expected):
    context = model.context(len(TOKENS), **F32)
    context.eval(TOKENS[:MAX_DENSE_LENGTH])
    (dense,) = context.plans
    assert "not sparse: each query would choose all of its keys" in str(dense)
    context.eval(TOKENS[MAX_DENSE_LENGTH:][:1])
    assert context.plans[-1].path == "sparse"
    context.truncate(0)
    assert worst_nmse(in_pieces(context, [1, 3, 34, 35, 37, 63, 66, 67, 101, 129]), expected) <= 1e-5


def test_the_sparse_path_can_be_forced_and_a_dense_one_cannot(model, expected):
    context = model.context(len(TOKENS), **F32, attn="sparse")
    assert worst_nmse(in_pieces(context, [2, 21]), expected) <= 1e-5
    assert {plan.path for plan in context.plans} == {"sparse"}
    with pytest.raises(Error, match="tiled cannot run: it reads all keys"):
        model.context(len(TOKENS), **F32, attn="tiled")


def test_a_growing_context_needs_no_new_graph(model):
    context = model.context(1024, **F32)
    (runner,) = context._executor.runners
    counts = []
    for _ in range(20):
        context.eval(TOKENS[:50])
        context.eval([1])
        counts.append(len(runner._executables))
    assert len(set(counts)) == 1


def test_forks_part_inside_a_block_and_drafts_are_taken_back(family, model, expected):
    settings = replace(ContextSettings.parse(2, n_ctx=512, **F32), n_draft=6)
    executor = model.new_executor(model.plan_memory(settings))
    cache = executor.cache
    forward(executor, first=TOKENS[:70])
    cache.fork("first", "second")
    for n_kept in (1, 2, 3, 4, 5):
        start = cache.length("first")
        forward(executor, first=TOKENS[start:][:n_kept] + [7] * (7 - n_kept))
        cache.truncate(start + n_kept, "first")
        assert cache.length("first") == start + n_kept
    first, second = forward(executor, first=TOKENS[85:], second=OTHER[70:])
    assert worst_nmse(first, expected[85:]) <= 1e-5
    assert worst_nmse(second, transformers_logits(family(NAME)[1], OTHER)[70:]) <= 1e-5


def test_a_sequence_goes_back_to_a_checkpoint_inside_a_block(model, expected):
    context = model.context(len(TOKENS), **F32)
    context.eval(TOKENS[:67])
    context.eval(OTHER[::-1][:50])
    context.truncate(67)
    assert context._cache.length() == 67
    assert worst_nmse(context.eval(TOKENS[67:], all_logits=True), expected[67:]) <= 1e-5


@pytest.mark.parametrize("length", [2, 64, 70])
def test_a_sequence_comes_back_from_a_file_and_from_host_memory(model, expected, tmp_path, length):
    context = model.context(len(TOKENS), **F32)
    context.eval(TOKENS[:length])
    context.save(tmp_path / "saved.gguf")
    copy = HostCopy(context._cache.store, 0)
    names = {name.split(".")[-1] for name in gguf_io.read(tmp_path / "saved.gguf").tensors}
    assert ("indexer_keys" in names, "indexer_open" in names) == (length > 2, length != 64)

    for from_file in (True, False):
        context.truncate(0)
        context.eval(OTHER[::-1])  # This overwrites the pages.
        context.restore(tmp_path / "saved.gguf")
        if not from_file:
            context._cache.free(0)
            context._executor.forward([Input(OTHER[::-1], range(len(OTHER)), 0)])
            context._cache.free(0)
            copy.restore(0, length)
        assert context._cache.length() == length
        assert worst_nmse(context.eval(TOKENS[length:], all_logits=True), expected[length:]) <= 1e-5


def test_requests_are_preempted_and_share_prefixes(family):
    path, reference = family(NAME)
    prompts = [TOKENS[:57], TOKENS[50:108], TOKENS[100:159]]
    with syclama.LLM(path, **EXACT | {"n_ctx": 384}, n_parallel=3, spec_type="ngram", cache_ram=64) as llm:
        replies = llm.complete(prompts, max_tokens=80)
        assert counters(llm)["preemptions"]
        prompts.append(prompts[0] + replies[0].tokens + [5])
        replies.append(llm.complete(prompts[-1], max_tokens=6))
    assert replies[-1].usage.cached_tokens == 57 + 79
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = transformers_logits(reference, prompt + reply.tokens[:-1])
        assert reply.tokens == logits[len(prompt) - 1 :].argmax(axis=1).tolist()


@pytest.mark.parametrize(("cache", "kv_exact"), [("kv4", 16), ("q8_0", 16), ("q8_0", 0), ("kv2", 0), ("f16", 0)])
@pytest.mark.exhaustive
def test_other_cache_types(model, expected, tmp_path, cache, kv_exact):
    """Rounding may tip a query's choice of a block, of only 8 here, so the error is held against attending to all."""
    context = model.context(256, cache, cache, kv_exact=kv_exact)
    logits = in_pieces(context, [3, 70, 71, 133])
    dense = transformers_logits(make_family(NAME, indexer_budget=len(TOKENS)), TOKENS)
    ours, of_dense = (np.median(np.square(each - expected).sum(1)[MAX_DENSE_LENGTH:]) for each in (logits, dense))
    print(f"{cache}: the median error is {ours / of_dense:.1%} of dense attention's")
    assert ours < of_dense / 50
    context.truncate(133)
    context.save(tmp_path / "saved.gguf")
    fresh = model.context(256, cache, cache, kv_exact=kv_exact)
    fresh.restore(tmp_path / "saved.gguf")
    assert fresh._cache.length() == 133
    assert worst_nmse(fresh.eval(TOKENS[133:], all_logits=True), logits[133:]) <= 1e-5


@pytest.mark.parametrize(
    "placement",
    [
        {"device": "cpu", "n_gpu_layers": 2, "op_offload_min_batch": 9},
        {"device": "cpu", "n_gpu_layers": 2},
        {"device": "cpu,cpu"},
    ],
)
@pytest.mark.exhaustive
def test_layers_on_the_host_and_on_several_cards(family, expected, monkeypatch, placement):
    monkeypatch.setattr(pipeline, "PART_ROWS", 8)
    model = open_model(family(NAME)[0], Placement.from_options(PlacementOptions.from_keywords(placement)))
    executor = model.new_executor(model.plan_memory(ContextSettings.parse(n_ctx=256, n_ubatch=40, **F32)))
    assert worst_nmse(in_pieces(Context(executor, frozenset), [30, 71, 72, 75, 110]), expected) <= 1e-5
    assert len(executor.runners) == 2
    assert bool(executor.n_streamed_batches) == ("op_offload_min_batch" in placement)


def test_ranks_cannot_split_the_context(family):
    with pytest.raises(Error, match=r"-sm context would divide the blocks .* use -sm tensor"):
        declare_network(gguf_io.read(family(NAME)[0]), CARDS["b70"], Shard("context", 0, 2))


def test_the_plan_counts_the_indexers_keys(cli, family):
    def planned(n_ctx):
        return json.loads(cli("plan", "-m", family(NAME)[0], "-c", n_ctx, "--for", "b70", "--json").out)

    short, long = planned(1024), planned(2048)
    # Each of two layers has 64 bytes and a scale for every four positions.
    assert long["indexer_bytes"] - short["indexer_bytes"] == 2 * 1024 // 4 * 68
    assert [each["path"] for each in long["attention"]] == ["sparse", "sparse"]
    assert "2 of 4 layers attend to 32 positions that an indexer chooses" in cli("plan", "-m", family(NAME)[0]).out


@pytest.mark.parametrize(("card", "cache"), [("b70", "q8_0"), ("a770", "kv4"), (None, "q8_0")])
@pytest.mark.exhaustive(unless={"card": ["b70"]})
def test_the_plan_has_room_for_every_batch(model, card, cache):
    facts = CARDS[card] if card else model.device.facts
    network = declare_network(describe("qwen4:q4_0:4"), facts)
    settings = ContextSettings.parse(4, n_ctx=40000, type_k=cache, type_v=cache)
    plan = MemoryPlan(network, facts, settings)
    for counts in ([1], [2], [7], [31], [33], [200], [512], [1] * 4, [5, 4, 5], [30] * 4, [500, 1, 1]):
        rows = RowCounts.padded(dict(enumerate(counts)), settings.n_ubatch)
        for length in (max(counts), 2051, 2052, settings.n_ctx):
            shape = BatchShape(rows, rows, dict.fromkeys(rows.counts, length))
            plans = plan.attention.padded(plan.attention.plans(shape), shape)
            for n_outputs in (0, rows.sizes.n_rows):
                sizes = GraphSizes(rows.sizes.n_rows, n_outputs, rows.sizes.n_sequences)
                needed = plan.graph_builder.layers(facts, sizes, plans).scratch_sizes()
                assert all(nbytes <= plan.arena.slots[slot].nbytes for slot, nbytes in needed.items()), (counts, length)


def test_the_check_allows_for_near_ties_and_for_nothing_else():
    ranking = np.random.default_rng(0).permutation(2000)
    tables = [np.append(np.sort(ranking[:count]), 2000)[None] for count in counts_around(512)]

    def is_wrong(*chosen):
        return count_wrong_rows(np.hstack(chosen)[None], *tables)

    assert not is_wrong(ranking[:512], 2000)
    assert not is_wrong(ranking[:508], ranking[514:518], 2000)
    assert is_wrong(ranking[1:513], 2000)  # The best block is missing.
    assert is_wrong(ranking[:511], ranking[600], 2000)
    assert is_wrong(ranking[:511], -1, 2000)
    assert is_wrong(ranking[:511], ranking[0], 2000)
    assert is_wrong(ranking[:513])  # The open block is missing.

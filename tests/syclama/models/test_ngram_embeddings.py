"""Qwen 4's n-gram embeddings: their history under every mechanism, their table in the file, and their conversion."""

import copy
import json
import shutil
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gguf_io
import host_os
import syclama
from gguf_io import writer
from gguf_io.conversion import tensors as conversion
from gguf_io.conversion.checkpoint import list_tensors
from sycl_backend import default_backend
from syclama.runtime.batch import Input
from syclama.runtime.prompt import EmbeddingSpan
from syclama.runtime.streaming.host_mixers import NgramConvolutionJob, NgramLookUpJob
from syclama.weights.source import read_floats
from tests.support.drafting import EXACT, with_fixed_drafts
from tests.support.families import NGRAMS
from tests.support.models import edited_copy, greedy, random_tokens, transformers_logits, worst_nmse

NAME = "qwen4exp"
TABLE = "per_layer_token_embd.weight"
MODULE = "model.layers.2.ple.ple_embedding."
EOS = NGRAMS["eos_token_id"]
# Sequences end at the edges of batches, in their middle, and twice in a row.
TOKENS = [EOS if index in (5, 6, 20, 38, 39, 41, 70) else token for index, token in enumerate(random_tokens(90))]


def context_for(path, **options):
    return syclama.load(path, **options).context(160, "f32", "f32", n_ubatch=40)


def in_pieces(context, tokens, cuts):
    return np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(tokens, cuts)])


def test_history_crosses_batches_truncation_and_a_saved_prompt(family, tmp_path):
    path, reference = family(NAME)
    expected = transformers_logits(reference, TOKENS)
    context = context_for(path)
    assert worst_nmse(in_pieces(context, TOKENS, [1, 2, 6, 7, 21, 40, 41, 42, 80]), expected) <= 1e-5
    context.truncate(80)
    context.save(tmp_path / "prompt")
    assert worst_nmse(context.eval(TOKENS[80:], all_logits=True), expected[80:]) <= 1e-5
    context.truncate(0)
    context.eval(random_tokens(30, seed=1))
    context.restore(tmp_path / "prompt")
    assert context._executor.cache.length() == 80
    assert worst_nmse(context.eval(TOKENS[80:], all_logits=True), expected[80:]) <= 1e-5


def test_sequences_share_a_prefix_and_take_back_rejected_drafts(family):
    path, reference = family(NAME)
    with syclama.LLM(path, n_ctx=512, type_k="f32", type_v="f32", n_parallel=2, spec_type="ngram", draft_max=5) as llm:
        executor = llm._engine.executor
        texts = {"a": TOKENS[:30]}
        executor.forward([Input(texts["a"], range(30), 0, "a")])
        executor.cache.fork("a", "b")
        texts["b"] = list(texts["a"])
        for step in range(4):
            drafts = {seq: random_tokens(5, seed=10 * step + number) for number, seq in enumerate(texts)}
            batch = [Input(drafts[seq], range(len(text), len(text) + 5), 5, seq) for seq, text in texts.items()]
            logits = np.empty((10, reference.config.vocab_size), np.float32)
            executor.forward(batch, logits)
            for seq, found, n_accepted in zip(drafts, np.split(logits, 2), (1 + step, 4 - step), strict=True):
                assert worst_nmse(found, transformers_logits(reference, texts[seq] + drafts[seq])[-5:]) <= 1e-5
                texts[seq] += drafts[seq][:n_accepted]
                executor.cache.truncate(len(texts[seq]), seq)
                assert executor.cache.length(seq) == len(texts[seq])


def test_without_an_image_token_embedding_rows_are_hashed_as_ends_of_sequence(family):
    import torch

    path, reference = family(NAME)
    tokens = torch.tensor([TOKENS[:20]])
    embeddings = reference.get_input_embeddings()(tokens)
    tokens[0, 8:14] = EOS
    hidden = reference.model(inputs_embeds=embeddings, ple_input_ids=tokens).last_hidden_state
    logits = np.empty((20, reference.config.vocab_size), np.float32)
    span = EmbeddingSpan(8, embeddings[0, 8:14].numpy())
    context_for(path)._executor.forward([Input(TOKENS[:20], range(20), 20, spans=[span])], logits)
    assert worst_nmse(logits, reference.lm_head(hidden)[0].numpy()) <= 1e-5


@pytest.mark.parametrize(
    "placement",
    [
        {"device": "cpu", "n_gpu_layers": 1, "op_offload_min_batch": 9},
        {"device": "cpu,cpu", "tensor_split": "1,3"},
        {"device": "cpu", "load_mode": "none"},
        {"device": "cpu", "load_mode": "mmap"},
    ],
)
@pytest.mark.exhaustive
def test_every_placement_gives_the_same_logits(family, placement):
    # One model has them in its first layer, which -ngl leaves to the CPU. The other has them in its last.
    path, reference = family("qwen4moe" if "n_gpu_layers" in placement else NAME)
    context = context_for(path, **placement)
    assert worst_nmse(in_pieces(context, TOKENS, [40, 41, 44, 79]), transformers_logits(reference, TOKENS)) <= 1e-5
    if "n_gpu_layers" in placement:
        assert context._executor.n_streamed_batches == 3
        assert {NgramLookUpJob, NgramConvolutionJob} <= set(map(type, context._memory_plan.host.jobs))


@pytest.mark.exhaustive
def test_tokens_that_run_ahead_on_the_device_are_hashed(family, monkeypatch):
    path, _ = family(NAME)
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-plain")
    prompts = [TOKENS[:12], TOKENS[30:45]]
    with syclama.LLM(path, device="cpu", n_parallel=2, spec_type="none", **EXACT) as llm:
        executor = llm._engine.executor
        submit = executor.submit
        were_ahead = []

        def watched(batch, *arguments, **keywords):
            were_ahead.append(any(each.tokens[-1] < 0 for each in batch))
            return submit(batch, *arguments, **keywords)

        monkeypatch.setattr(executor, "submit", watched)
        found = [reply.tokens for reply in llm.complete(prompts, max_tokens=12)]
    assert any(were_ahead)
    monkeypatch.delenv("SYCLAMA_KERNELS")
    with with_fixed_drafts(syclama.LLM(path, device="cpu", n_parallel=2, spec_type="ngram", **EXACT)) as llm:
        assert found == [reply.tokens for reply in llm.complete(prompts, max_tokens=12)]


def test_a_prompt_comes_back_from_host_memory(family):
    path, _ = family(NAME)
    with syclama.LLM(path, n_parallel=1, spec_type="none", cache_ram=64, **EXACT) as llm:
        prompt = TOKENS + llm.complete(TOKENS, max_tokens=3).tokens + TOKENS[:4]
        for seed in range(1, 5):  # These take all slots on the device.
            llm.complete(random_tokens(90, seed), max_tokens=1)
        reply = llm.complete(prompt, max_tokens=8)
    assert reply.usage.cached_tokens >= len(TOKENS)
    assert reply.tokens == greedy(family(NAME)[1], prompt, 8)


def with_huge_table(source, target, table_bytes):
    """Copy a model, and move its table's rows to the end of a far larger one. The rest is a hole in the file."""
    file = gguf_io.read(source)
    table = file.tensors[TABLE]
    n_skipped = table_bytes // (table.nbytes // table.shape[0])
    metadata = dict(file.metadata)
    metadata[f"{NAME}.ple.head_offsets"] = metadata[f"{NAME}.ple.head_offsets"] + np.uint64(n_skipped)
    others = [each for each in file.tensors.values() if each is not table]
    tensors = [gguf_io.LazyTensor(each.name, each.type, each.shape, each.read) for each in others]
    huge = gguf_io.LazyTensor(TABLE, table.type, (n_skipped + table.shape[0], table.shape[1]), table.read)
    writer._write_header(target, metadata, [*tensors, huge], 32)
    with target.open("r+b") as out:
        out.seek(0, 2)
        for tensor in (*tensors, huge):
            writer._pad(out, 32)
            out.seek(tensor.nbytes - tensor.produce().nbytes, 1)
            out.write(tensor.produce().data)
        writer._pad(out, 32)
    return target


@pytest.mark.skipif(not host_os.HAS_MADVISE, reason="the file would not be sparse")
def test_a_table_of_50_gb_takes_no_memory_and_only_its_rows_are_requested(family, cli, tmp_path, monkeypatch):
    path, reference = family(NAME)
    huge = with_huge_table(path, tmp_path / "huge.gguf", 50 * 10**9)
    small_plan, huge_plan = (json.loads(cli("plan", "-m", each, "-c", 160, "--json").out) for each in (path, huge))
    assert huge_plan["table_in_file_bytes"] > 50 * 10**9
    for key in ("weights_bytes", "mapped_bytes", "total_bytes"):
        assert huge_plan[key] == small_plan[key]

    requests = []
    request_pages = host_os.request_pages

    def watched(mapping, ranges):
        requests.append(list(ranges))
        request_pages(mapping, requests[-1])

    monkeypatch.setattr(host_os, "request_pages", watched)
    model = syclama.load(huge)
    (ngrams,) = model.network.ngrams.values()
    expected = reference.get_parameter(f"{MODULE}ngram_embedding.weight").numpy()[[5, 800, 5, 0]]
    device = default_backend().host(default_backend().host_facts())
    rows = device.buffer(expected.nbytes)
    ngrams.table.fetch(ngrams.shape.head_starts[0] + np.array([5, 800, 5, 0]), device, rows)
    np.testing.assert_array_equal(device.read(rows, expected.shape), expected)
    (ranges,) = requests
    assert len(ranges) == 3
    assert min(start for start, _ in ranges) > 49 * 10**9


@pytest.mark.exhaustive
def test_a_model_runs_from_a_table_of_50_gb(family, tmp_path):
    path, reference = family(NAME)
    logits = context_for(with_huge_table(path, tmp_path / "huge.gguf", 50 * 10**9)).eval(TOKENS[:40], all_logits=True)
    assert worst_nmse(logits, transformers_logits(reference, TOKENS[:40])) <= 1e-5


@pytest.fixture
def checkpoint(family, tmp_path):
    """`checkpoint(edit)` returns a copy of the model's folder, after `edit` has changed its dict of tensors."""

    def make(edit):
        folder = shutil.copytree(family(NAME)[0].with_name(NAME), tmp_path / "checkpoint")
        tensors = load_file(folder / "model.safetensors")
        edit(tensors)
        save_file(tensors, folder / "model.safetensors")
        return folder

    return make


def test_an_fp8_table_converts_with_its_scale(family, checkpoint, tmp_path, pytestconfig):
    import torch

    scale = np.float32(1 / 128)

    def to_fp8(tensors):
        for name in filter(lambda name: ".shard_" in name, tensors):
            tensors[name] = (tensors[name] / scale).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{MODULE}ngram_embedding.weight_scale"] = np.array(scale)

    (path,) = gguf_io.convert(checkpoint(to_fp8), tmp_path / "fp8.gguf", "f32")
    reference = copy.deepcopy(family(NAME)[1])
    weight = reference.get_parameter(f"{MODULE}ngram_embedding.weight")
    rounded = (weight / scale).to(torch.float8_e4m3fn)
    table = gguf_io.read(path).tensors[TABLE]
    assert (table.type, table.shape) == ("f8_e4m3", tuple(weight.shape))
    np.testing.assert_array_equal(table.data, rounded.view(torch.uint8).numpy().ravel())
    assert syclama.load(path).network.ngrams[2].table.scale == scale
    if pytestconfig.getoption("exhaustive"):
        weight.copy_(rounded.float() * scale)
        logits = context_for(path).eval(TOKENS[:40], all_logits=True)
        assert worst_nmse(logits, transformers_logits(reference, TOKENS[:40])) <= 1e-5


def test_a_table_is_quantized_in_bounded_memory(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    parts = {f"part{index}": rng.standard_normal((10_000, 64), np.float32) for index in range(3)}
    save_file(parts, tmp_path / "parts.safetensors")
    sources = list(list_tensors([tmp_path / "parts.safetensors"]).values())
    rule = conversion.TensorRule(TABLE, (30_000, 64), {}, np.asarray, is_stack=True)
    monkeypatch.setattr(conversion, "_CHUNK_VALUES", 64 * 300)
    tensor = conversion.lazy_tensor(conversion.MatchedRule(rule, sources), "q8_0", tmp_path)
    tracemalloc.start()
    gguf_io.write(tmp_path / "table.gguf", {"general.architecture": NAME}, [tensor])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < parts["part0"].nbytes / 2
    expected = gguf.quants.quantize(np.concatenate(list(parts.values())), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(gguf_io.read(tmp_path / "table.gguf").tensors[TABLE].data, expected.ravel())


def test_without_its_constants_a_checkpoint_gets_those_of_transformers(family, checkpoint, tmp_path):
    def drop_constants(tensors):
        for name in ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"):
            del tensors[MODULE + name]

    (path,) = gguf_io.convert(checkpoint(drop_constants), tmp_path / "model.gguf", "f32")
    for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes"):
        found, expected = (gguf_io.read(each).require(f"{NAME}.ple.{key}", list) for each in (path, family(NAME)[0]))
        assert found == expected


def test_taps_may_be_bf16_as_in_llama_cpps_files(family, tmp_path):
    name = "blk.2.ple_conv1d.weight"
    taps = gguf_io.read(family(NAME)[0]).tensors[name]
    rounded = taps.data.view(np.float32).astype(ml_dtypes.bfloat16)
    path = edited_copy(family(NAME)[0], tmp_path / "bf16.gguf", tensors={name: ("bf16", taps.shape, rounded)})
    np.testing.assert_array_equal(read_floats(gguf_io.read(path).tensors[name]), rounded.astype(np.float32))
    assert syclama.load(path).network.ngrams


def test_a_missing_part_of_the_table_is_named(checkpoint, tmp_path):
    folder = checkpoint(lambda tensors: tensors.pop(f"{MODULE}ngram_embedding.shard_3.weight"))
    with pytest.raises(gguf_io.FileError, match=r"shard_3\.weight missing"):
        gguf_io.convert(folder, tmp_path / "model.gguf", "f32")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layers", [0, 1], "should name one of the"),
        ("ngram_size", 9, "supported are 2 to 8 tokens"),
        ("head_vocab_sizes", [211, 0, 5, 7], "4 whole numbers of at least 1"),
        ("head_offsets", [0, 0, 0, 2**30], "heads need"),
    ],
)
def test_a_damaged_hash_is_refused(family, tmp_path, key, value, message):
    path = edited_copy(family(NAME)[0], tmp_path / "damaged.gguf", {f"{NAME}.ple.{key}": value})
    with pytest.raises(syclama.Error, match=message):
        syclama.load(path)

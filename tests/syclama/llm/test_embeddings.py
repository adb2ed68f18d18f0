"""Embeddings and reranking against transformers and llama.cpp."""

import asyncio
import functools
import json
from pathlib import Path

import numpy as np
import pytest

import gguf_io
import syclama
from tests.support.llama_cpp import llama_cpp_embeddings, llama_cpp_tokens
from tests.support.models import PROSE, edited_copy, transformers_logits, worst_nmse
from tests.support.server import serving
from tests.support.vocabularies import SAMPLES

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*filter(str.strip, PROSE.read_text(encoding="utf-8").split("."))][:12]
TEXTS += [*list(SAMPLES.values())[1:], SAMPLES["prose"][:400]]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A function from a repository to its f16 file and its folder."""
    from huggingface_hub import hf_hub_download

    @functools.cache
    def make(name):
        files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        folder = Path(
            *[hf_hub_download(name, file) for file in files + ["1_Pooling/config.json"] * (name == MINILM)][:1]
        ).parent
        gguf_io.convert(folder, path := tmp_path_factory.mktemp("bert") / "model.gguf", "f16")
        return path, folder

    return make


def transformers_result(folder, kind, *texts):
    import torch
    import transformers

    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return getattr(transformers, kind).from_pretrained(folder)(**inputs)[0].numpy(), inputs[
            "attention_mask"
        ].numpy()


def test_minilms_embeddings_are_transformers(published, monkeypatch):
    path, folder = published(MINILM)
    hidden, mask = transformers_result(folder, "AutoModel", TEXTS)
    means = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    llm = syclama.LLM(path)
    found = llm.embed(TEXTS * 3)[-len(TEXTS) :]
    assert found.dtype == np.float32 and ((found * means).sum(1) / np.linalg.norm(means, axis=1)).min() >= 0.9999
    assert worst_nmse(llm.embed(TEXTS[0], normalize=False), means[0]) <= 1e-5
    assert worst_nmse(syclama.LLM(llm.model, pooling="cls").embed(TEXTS, normalize=False), hidden[:, 0]) <= 1e-5
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    assert worst_nmse(syclama.LLM(path).embed(TEXTS[:2], normalize=False), means[:2]) <= 1e-5


def test_llama_cpp_reads_our_bert_alike(published, llama_cpp):
    path = published(MINILM)[0]
    text = " ".join(TEXTS[-6:]) + " Ünïcödé [MASK] unaffable"
    text = text.replace("안녕하세요", "")  # llama.cpp keeps the first part of each syllable alone
    assert syclama.load(path).tokenize(text, special=True) == llama_cpp_tokens(llama_cpp, path, text, special=True)
    (line,) = llama_cpp_embeddings(llama_cpp, path, TEXTS[1].strip().replace("\n", " "))
    assert syclama.LLM(path).embed(TEXTS[1]) @ line >= 0.9999


def test_the_cross_encoder_scores_as_transformers_does(published):
    (path, folder) = published(CROSS)
    query = "What did the keeper do at night?"
    texts = [t for t in TEXTS if t]
    expected = transformers_result(folder, "AutoModelForSequenceClassification", [query] * len(texts), texts)[0][:, 0]
    llm = syclama.LLM(path)
    found = llm.rerank(query, texts)
    assert llm.rerank(query, []).shape == (0,)
    assert np.abs(found - expected).max() < 0.01 and (np.argsort(-found)[:10] == np.argsort(-expected)[:10]).all()

    async def rerank():
        async with syclama.AsyncLLM(llm.model) as async_llm:
            return await async_llm.rerank(query, texts)

    assert np.abs(asyncio.run(rerank()) - expected).max() < 0.01


def test_what_an_encoder_cannot_do_is_refused(published, cli):
    path = published(MINILM)[0]
    llm = syclama.LLM(path)
    long = "word " * 4_000_000
    assert llm.embed([]).shape == (0, 384)
    assert np.allclose(llm.embed(long, truncate=True), llm.embed("word " * 510), atol=1e-6)
    for call, message in (
        (lambda: llm.embed([long]), "more than the 512 tokens"),
        (lambda: llm.embed([None]), "must be a string"),
        (lambda: llm.embed(5), "must be a string or a list"),
        (lambda: llm.rerank("a", ["b"]), "no classifier"),
        (lambda: llm.chat("Hi"), "generates no text"),
        (lambda: llm.complete("Hi"), "generates no text"),
        (llm.model.context, "generates no text"),
        (lambda: syclama.LLM(llm.model, type_k="q8_0"), "keeps no cache"),
    ):
        with pytest.raises(syclama.Error, match=message):
            call()
    assert "generates no text" in cli("run", "-m", path, "-p", "a").err and cli("plan", "-m", path).status == 0


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_a_decoder_embeds_while_it_generates(family, name):
    import torch

    path, reference = family(name)
    llm = syclama.LLM(path, type_k="f32", type_v="f32", n_ubatch=40, ignore_eos=True)
    texts = TEXTS[:6]
    expected = llm.complete("It", max_tokens=30, temperature=0)
    stream = llm.complete("It", max_tokens=30, temperature=0, stream=True)
    first = next(stream)
    found = llm.embed(texts, normalize=False)
    assert first.tokens + [token for piece in stream for token in piece.tokens] == expected.tokens
    for text, row in zip(texts, found, strict=True):
        assert worst_nmse(row, reference.model(torch.tensor([llm.model.tokenize(text)]))[0][0].mean(0).numpy()) <= 1e-5


def test_a_server_embeds_with_a_chat_model_only_if_it_was_told_to(tiny):
    with serving("-m", tiny.path, "-c", 256) as server:
        status, body = server.call("/v1/embeddings", {"input": "It was"})
        assert status == 501 and b"--embeddings" in body
    with serving("-m", tiny.path, "-c", 256, "--embeddings") as server:
        (found,) = server.client.embeddings.create(model="any", input="It was").data
        status, body = server.call("/v1/rerank", {"query": "It", "documents": ["was"]})
        assert status == 501 and b"no classifier" in body
    assert np.allclose(found.embedding, syclama.LLM(tiny.model).embed("It was"), atol=1e-4)


def test_a_pooling_marks_an_embedding_model_and_a_classifier_does_not(tiny, published, tmp_path):
    expected = syclama.LLM(tiny.model, pooling="last").embed("It was")
    pooled = edited_copy(tiny.path, tmp_path / "pooled.gguf", {"llama.pooling_type": 3})
    for llm in (syclama.LLM(pooled, embeddings=False), syclama.LLM(tiny.model, pooling="last", embeddings=False)):
        assert np.array_equal(llm.embed("It was"), expected)
    unmarked = edited_copy(published(MINILM)[0], tmp_path / "bert.gguf", {"bert.pooling_type": None})
    assert syclama.LLM(unmarked, embeddings=False).embed("It was").shape == (384,)
    for model in (tiny.model, published(CROSS)[0]):
        with pytest.raises(syclama.Error, match="not made for embeddings"):
            syclama.LLM(model, embeddings=False).embed([[1, 2, 3]])


def test_reranking_needs_a_classifier(tiny, cli):
    with pytest.raises(syclama.Error, match="no classifier"):
        syclama.LLM(tiny.model).rerank("It", ["was"])
    status, _, err = cli("serve", "-m", tiny.path, "--port", 0, "--rerank")
    assert status == 1 and "no classifier" in err


def test_qwen3_embedding_pools_at_the_end_token_that_it_adds(family, tmp_path):
    import tokenizers
    import torch

    path, reference = family("qwen3")
    reference.config.tie_word_embeddings = True
    reference.model.save_pretrained(tmp_path)
    reference.config.tie_word_embeddings = False
    tokenizer = tokenizers.Tokenizer.from_file(str(path.with_suffix("") / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(
        json.dumps({"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False})
    )
    gguf_io.convert(tmp_path, tmp_path / "model.gguf", "f32")
    found = syclama.LLM(tmp_path / "model.gguf", type_k="f32", type_v="f32").embed(TEXTS[0], normalize=False)
    assert worst_nmse(found, reference.model(torch.tensor([tokenizer.encode(TEXTS[0]).ids]))[0][0, -1].numpy()) <= 1e-5


def test_a_decoder_reranks_through_its_template(family, tmp_path):
    path, reference = family("qwen3")
    rows = reference.lm_head.weight[[7, 9]].numpy()
    template = "<s>Q: {query}\nD: {document}</s>ok"
    keys = {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": template}
    edited = edited_copy(path, tmp_path / "reranker.gguf", keys, {"cls.output.weight": ("f32", rows.shape, rows)})
    llm = syclama.LLM(edited, type_k="f32", type_v="f32")
    tokens = [
        1,
        *llm.model.tokenize("Q: the sea\nD: the light</s>", bos=False),
        2,
        *llm.model.tokenize("ok", bos=False),
    ]
    yes, no = transformers_logits(reference, tokens)[-1, [7, 9]]
    assert llm.rerank("the sea", ["the light</s>"])[0] == pytest.approx(1 / (1 + np.exp(no - yes)), abs=1e-4)

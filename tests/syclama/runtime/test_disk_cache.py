"""Prefixes in a prompt cache folder serve a later engine, with the logits that a fresh evaluation gives."""

import os
import shutil

import numpy as np
import pytest

import syclama
from syclama.generation import Prompt, Sequence
from syclama.llm import cache_folder
from syclama.runtime.kv_cache import disk_cache, disk_entries
from syclama.sampling import Sampler
from tests.support.models import PROSE, random_tokens

OPTIONS = {"type_k": "f32", "type_v": "f32", "n_ctx": 1024, "n_ubatch": 64, "cache_ram": 0, "spec_type": "none"}
DOCUMENT = random_tokens(600)
OTHER_DOCUMENT = random_tokens(500, 11)
FIRST = random_tokens(45, 12)
SECOND = random_tokens(20, 13)


def new_sequence(tokens, max_tokens=3):
    sequence = Sequence(Prompt(tokens), Sampler(temperature=0), max_tokens)
    sequence.rows = []
    sequence.on_token = lambda token, logits: sequence.rows.append(np.array(logits))
    return sequence


def ask(llm, tokens, max_tokens=3, reuses_prefix=True):
    sequence = new_sequence(tokens, max_tokens)
    sequence.reuses_prefix = reuses_prefix
    llm._engine.run([sequence])
    assert not sequence.error
    return sequence


def assert_as_if_fresh(llm, sequence, limit=1e-6):
    fresh = ask(llm, sequence.prompt.tokens, sequence.n_generated, reuses_prefix=False)
    assert fresh.n_cached == 0 and fresh.tokens == sequence.tokens
    expected = np.stack(fresh.rows)
    assert np.square(np.stack(sequence.rows) - expected).sum() <= limit * np.square(expected).sum()


def entries(folder):
    return sorted(folder.glob("*/*.kv"))


@pytest.fixture
def open_llm(family, tmp_path):
    def open_llm(name="qwen3", **options):
        return syclama.LLM(family(name)[0], **OPTIONS | options, prompt_cache=f"{tmp_path}/cache/")

    return open_llm


@pytest.mark.exhaustive(unless={"name": ["qwen3", "qwen35", "gemma2"]})
@pytest.mark.parametrize("name", ["qwen3", "qwen35", "gemma2", "mistral-window", "gemma4", "deepseek2", "qwen4exp"])
def test_a_new_question_on_either_document_evaluates_little(open_llm, name):
    with open_llm(name) as llm:
        for tokens in (DOCUMENT + FIRST, OTHER_DOCUMENT + FIRST, SECOND):
            ask(llm, tokens)
    with open_llm(name) as llm:
        for document in (DOCUMENT, OTHER_DOCUMENT):
            sequence = ask(llm, document + SECOND)
            assert len(document) - 32 < sequence.n_cached <= len(document)
            assert_as_if_fresh(llm, sequence)


@pytest.mark.exhaustive(unless={"name": ["qwen3"], "cache": ["kv4"]})
@pytest.mark.parametrize("cache", ["q4_0", "kv4"])
@pytest.mark.parametrize("name", ["qwen3", "qwen35", "gemma2"])
def test_a_quantized_prefix_comes_back_with_its_exact_ends(open_llm, name, cache):
    with open_llm(name, type_k=cache, type_v=cache) as llm:
        ask(llm, DOCUMENT + FIRST)
    with open_llm(name, type_k=cache, type_v=cache) as llm:
        sequence = ask(llm, DOCUMENT + SECOND, 1)
        assert sequence.n_cached > len(DOCUMENT) - 32
        fresh = ask(llm, DOCUMENT + SECOND, 1, reuses_prefix=False).rows[0]
    with open_llm(name) as llm:
        unquantized = ask(llm, DOCUMENT + SECOND, 1)
    assert unquantized.n_cached == 0
    # Values that round the other way cost a few hundredths of what quantizing does.
    assert np.square(sequence.rows[0] - fresh).sum() < 0.05 * np.square(unquantized.rows[0] - fresh).sum()


def test_only_what_is_worth_it_is_written_and_only_once(open_llm, tmp_path):
    with open_llm() as llm:
        before = entries(tmp_path / "cache")
        ask(llm, FIRST)
        ask(llm, DOCUMENT, reuses_prefix=False)
    with open_llm(prompt_cache_ro=True) as llm:
        ask(llm, DOCUMENT)
    assert entries(tmp_path / "cache") == before
    with open_llm() as llm:
        ask(llm, DOCUMENT + FIRST)
        ask(llm, DOCUMENT + FIRST[::-1])
    pages = [path for path in entries(tmp_path / "cache") if path.stat().st_size > 4096]
    assert len(pages) == len(DOCUMENT) // 64 + 4  # Each question reaches into two pages.


def test_an_answer_is_kept_and_a_full_queue_loses_nothing(open_llm, monkeypatch):
    monkeypatch.setattr(disk_entries, "_MAX_QUEUED_BYTES", 0)
    with open_llm("qwen35") as llm:
        conversation = ask(llm, FIRST, 300).tokens
    with open_llm("qwen35") as llm:
        sequence = ask(llm, conversation + SECOND)
        assert sequence.n_cached == len(conversation) - 1
        assert_as_if_fresh(llm, sequence)


def test_a_damaged_page_is_computed_and_written_again(open_llm, tmp_path):
    with open_llm() as llm:
        ask(llm, DOCUMENT + FIRST)
    pages = [path for path in entries(tmp_path / "cache") if path.stat().st_size > 4096]
    fifth = sorted(pages, key=lambda path: path.stat().st_mtime_ns)[4]
    contents = bytearray(fifth.read_bytes())
    contents[len(contents) // 2] ^= 1
    fifth.write_bytes(contents)
    with open_llm() as llm:
        sequence = ask(llm, DOCUMENT + SECOND)
        assert 0 < sequence.n_cached < len(DOCUMENT)
        assert_as_if_fresh(llm, sequence)
    with open_llm() as llm:
        assert ask(llm, DOCUMENT + FIRST).n_cached >= len(DOCUMENT)


def test_others_decode_while_a_prefix_loads_and_never_share_half_of_it(open_llm, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOAD_SECONDS_PER_STEP", 0)
    with open_llm() as llm:
        ask(llm, DOCUMENT + FIRST)
    with open_llm(n_parallel=3) as llm:
        engine = llm._engine
        cancelled = new_sequence(DOCUMENT + SECOND)
        engine.add([cancelled])
        engine.step()
        engine.cancel([cancelled])
        assert cancelled.n_evaluated == 0 and engine.count_pages()["free"] == engine.cache.n_pages

        short, first, second = map(new_sequence, (SECOND, DOCUMENT + SECOND, DOCUMENT + FIRST[::-1]))
        for sequence in (short, first, second):
            engine.add([sequence])
        while not short.finish_reason:
            engine.step()
        assert first.n_evaluated == 0
        while engine.is_busy:
            engine.step()
        for sequence in (first, second):
            assert sequence.n_cached == len(DOCUMENT)
            assert_as_if_fresh(llm, sequence)


def test_a_model_is_hashed_once_and_again_when_it_changes(family, tmp_path, monkeypatch):
    hashed = []
    hash_tensors = cache_folder.hash_tensors
    monkeypatch.setattr(cache_folder, "hash_tensors", lambda model: hashed.append(1) or hash_tensors(model))
    monkeypatch.setattr(cache_folder, "_SETTLED_NANOSECONDS", 0)
    path = shutil.copy(family("qwen3")[0], tmp_path / "model.gguf")

    def n_cached(**options):
        with syclama.LLM(path, **OPTIONS, **options, prompt_cache=tmp_path) as llm:
            return ask(llm, DOCUMENT).n_cached

    assert [n_cached(), n_cached(), n_cached(rope_freq_base=777.0), len(hashed)] == [0, len(DOCUMENT) - 1, 0, 1]
    with open(path, "r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(np.float32(0.125).tobytes())
    assert [n_cached(), len(hashed)] == [0, 2]


def test_run_makes_a_folder_of_a_path_that_ends_in_a_slash(tiny, cli, tmp_path):
    flags = "run", "-m", tiny.path, "-n", 4, "--temp", 0, "-c", 2048, "-p", PROSE.read_text("utf-8")[:1500]
    flags += "--prompt-cache", f"{tmp_path}/new/", "--prompt-cache-size", 64
    first = cli(*flags)
    second = cli(*flags)
    assert "restored" not in first.err and "tokens restored from" in second.err
    assert entries(tmp_path / "new") and first.out == second.out


@pytest.mark.exhaustive
def test_it_does_not_matter_which_device_had_which_layer(open_llm):
    with open_llm("qwen35", device="cpu,cpu", tensor_split="1,1") as llm:
        ask(llm, DOCUMENT + FIRST)
    with open_llm("qwen35") as llm:
        sequence = ask(llm, DOCUMENT + SECOND)
        assert sequence.n_cached > len(DOCUMENT) - 32
        assert_as_if_fresh(llm, sequence)

"""A context can be saved and restored, from Python and with --prompt-cache."""

import hashlib
import re
import stat
import sys
import zlib

import gguf
import numpy as np
import pytest
import torch

import gguf_io
import syclama
from tests.support.models import PROSE, TEMPLATE, edited_copy, random_tokens, worst_nmse

TOKENS = random_tokens(230)


@pytest.mark.parametrize("name", ["qwen2", "gemma4", "qwen35"])
def test_a_restored_context_gives_the_same_logits(family, tmp_path, name):
    model = syclama.load(family(name)[0])
    path = tmp_path / "cache"
    saved = model.context(300, "q8_0", "q4_0")
    restored = model.context(256, "q8_0", "q4_0", n_ubatch=16)
    saved.eval(TOKENS[:200], positions=range(5, 205))
    list(saved.generate([9], max_tokens=3, seed=0))
    saved.save(path)
    restored.eval([1, 2, 3])
    restored.restore(path)
    assert restored.tokens == saved.tokens and restored._executor.cache.length() == 203
    assert np.array_equal(restored.eval([4, 5], all_logits=True), saved.eval([4, 5], all_logits=True))


def test_smollm_restores_exactly_and_stays_quantized(smollm_gguf, tmp_path):
    model = syclama.load(smollm_gguf("q8_0"))
    saved, restored = (model.context(512, "q8_0", "q8_0") for _ in range(2))
    saved.eval(TOKENS)
    saved.save(tmp_path / "cache")
    restored.restore(tmp_path / "cache")
    assert np.array_equal(restored.eval([4]), saved.eval([4]))
    assert (tmp_path / "cache").stat().st_size < 1.01 * len(TOKENS) * 30 * 3 * 2 * 68


def test_another_kernel_family_reads_it(family, tmp_path, monkeypatch):
    path = family("qwen35")[0]
    saved = syclama.load(path).context(64)
    saved.eval(TOKENS[:40])
    saved.save(tmp_path / "cache")
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-8")
    restored = syclama.load(path, "cpu").context(64, n_ubatch=1)
    restored.restore(tmp_path / "cache")
    assert worst_nmse(restored.eval([4]), saved.eval([4])) < 1e-4


def test_a_damaged_or_foreign_file_is_reported_and_left_alone(tiny, tmp_path, cli):
    context = tiny.model.context(256)
    path = tmp_path / "cache"
    context.eval(TOKENS)
    context.save(path)
    good = path.read_bytes()

    def made_by(other):
        other.eval([1])
        other.save(tmp_path / "other")
        contents = (tmp_path / "other").read_bytes()
        (tmp_path / "other").unlink()
        return contents

    weight = gguf_io.read(tiny.path).tensors["blk.0.attn_k.weight"]
    nudged = weight.data.copy()
    nudged[9000] ^= 1
    sibling = edited_copy(tiny.path, tmp_path / "sibling.gguf", tensors={weight.name: ("f32", weight.shape, nudged)})
    newer = edited_copy(path, tmp_path / "newer", {"syclama-prompt-cache.version": 4}).read_bytes()
    for contents, fault in [
        (b"", "not a whole prompt cache"),
        (b"my notes, which I need to keep", "not a whole prompt cache"),
        (good[:-5000], "not a whole prompt cache"),
        (good[:-5000] + bytes([good[-5000] ^ 4]) + good[-4999:], "checksum is wrong"),
        (tiny.path.read_bytes(), "not a prompt cache"),
        (newer, "version 4"),
        (made_by(syclama.load(sibling).context(8)), "another model"),
        (made_by(tiny.model.context(8, "f32")), "made with '-ctk f32 -ctv f16'"),
    ]:
        path.write_bytes(contents)
        for action in (context.restore, context.save):
            with pytest.raises(syclama.Error, match=f"{fault}.*left alone"):
                action(path)
        status, out, err = cli("run", "-m", tiny.path, "-p", "a", "--prompt-cache", path)
        assert (status, out, err.count("\n")) == (1, "", 1) and fault in err
        assert path.read_bytes() == contents and context.tokens == TOKENS


def test_a_save_that_fails_keeps_the_old_file(tiny, tmp_path, monkeypatch):
    context = tiny.model.context(256)
    path = tmp_path / "cache"
    context.eval(TOKENS[:9])
    context.save(path)
    before = path.read_bytes()
    context.eval(TOKENS)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(syclama.Error, match="No space left"):
        context.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "again"), [("qwen2", 1), ("gemma3", 8), ("qwen35", 8)])
def test_run_evaluates_only_what_the_file_lacks(cli, family, tmp_path, name, again):
    text = PROSE.read_text(encoding="utf-8")[:700]

    def run(prompt, *cache):
        status, out, err = cli(
            "run", "-m", family(name)[0], "-p", prompt, "-n", 6, "--temp", 0, "-ctk", "f32", "-ctv", "f32", *cache
        )
        assert status == 0
        return out, int(re.search(r"^prompt: (\d+)", err, re.M)[1])

    cache = ("--prompt-cache", tmp_path / "cache")
    expected, count = run(text)
    assert [run(text, *cache), run(text, *cache)] == [(expected, count), (expected, again)]
    longer, evaluated = run(text + " and then", *cache)
    assert longer == run(text + " and then")[0] and evaluated < 16
    assert run(text[:300], *cache)[0] == run(text[:300])[0]


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "qwen35"])
def test_a_piped_document_is_reused_for_another_question(cli, family, pipe, tmp_path, name):
    prose = PROSE.read_text(encoding="utf-8")
    flags = "-m", family(name)[0], "--chat-template-file", TEMPLATE, "-n", 4, "--temp", 0, "-ctk", "f32", "-ctv", "f32"

    def ask(document, question, *cache):
        """Return the answer, the tokens that the notice calls reused, and the tokens that were evaluated."""
        pipe(document.encode())
        status, out, err = cli("chat", *flags, "-st", "-sys", "Be brief", "-p", question, *cache)
        assert status == 0
        notice = re.search(r"^prompt cache: (\d+) of its", err, re.MULTILINE)
        return out, int(notice[1]) if notice else 0, int(re.search(r"\[prompt: (\d+)", err)[1])

    cache = "--prompt-cache", tmp_path / "cache"
    ask(prose[:900], "Who is it about?", *cache)
    for question in ("Summarize it", "Where is it set?"):
        expected, _, n_prompt = ask(prose[:900], question)
        answer, n_reused, n_evaluated = ask(prose[:900], question, *cache)
        assert answer == expected and n_reused + n_evaluated == n_prompt
        assert n_reused >= len(syclama.load(family(name)[0]).tokenize(prose[:900])) - 8
    expected, _, n_prompt = ask(prose[900:1500], "Summarize it")
    answer, n_reused, n_evaluated = ask(prose[900:1500], "Summarize it", *cache)
    assert answer == expected and n_reused + n_evaluated == n_prompt


def complete(model, path, prompt, **options):
    """Open an LLM on the prompt cache for one request, and return how many tokens that reused."""
    with syclama.LLM(model, prompt_cache=path, **options) as llm:
        return llm.complete(prompt, max_tokens=3, temperature=0, ignore_eos=True).usage.cached_tokens


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_new_file_is_private_and_a_replaced_one_keeps_its_mode(tiny, tmp_path):
    path = tmp_path / "cache"
    context = tiny.model.context(64)
    context.eval(TOKENS[:9])
    context.save(tmp_path / "context")
    complete(tiny.model, path, TOKENS[:60])
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    path.chmod(0o640)
    complete(tiny.model, path, TOKENS)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and complete(tiny.model, path, TOKENS) == len(TOKENS) - 1


@pytest.mark.parametrize("how", ["mode", "option"])
def test_a_read_only_file_is_used_and_never_written(tiny, tmp_path, cli, how):
    path = tmp_path / "cache"
    text = PROSE.read_text(encoding="utf-8")
    prompt = tiny.model.tokenize(text[:300])
    complete(tiny.model, path, prompt)
    before = path.read_bytes()
    if how == "mode":
        path.chmod(0o444)
    options = {"prompt_cache_ro": True} if how == "option" else {}
    assert complete(tiny.model, path, [*prompt, *TOKENS], **options) >= len(prompt)
    flags = ["--prompt-cache-ro"] if how == "option" else []
    status, _, err = cli("run", "-m", tiny.path, "-p", text[:600], "-n", 1, "--prompt-cache", path, *flags)
    assert status == 0 and "restored" in err and "saved" not in err and path.read_bytes() == before
    if how == "mode":
        assert "is read-only, so it is used and not updated" in err
        context = tiny.model.context(64)
        context.eval([1, 2])
        with pytest.raises(syclama.Error, match="read-only"):
            context.save(path)
    else:
        err = cli("run", "-m", tiny.path, "-p", "It was", "-n", 1, "--prompt-cache", tmp_path / "absent", *flags).err
        assert "does not exist" in err and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "qwen35"])
def test_opening_and_closing_leaves_the_file_as_it_was(family, tmp_path, name):
    model = syclama.load(family(name)[0])
    path = tmp_path / "cache"
    settings = {"n_ctx": 1024, "type_k": "q8_0", "type_v": "q8_0"}
    complete(model, path, TOKENS, **settings)
    before = path.read_bytes(), path.stat().st_mtime_ns
    for options in ({"n_ctx": 128}, {"n_ctx": 220}, {"kv_exact": 0}, {}):
        with syclama.LLM(model, prompt_cache=path, **settings | options) as llm, pytest.raises(syclama.Error):
            llm.complete([model.n_vocab])  # A request that is refused changes nothing either.
        assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_a_request_for_the_files_beginning_does_not_cut_it_and_a_new_prompt_replaces_it(tiny, tmp_path):
    path = tmp_path / "cache"
    complete(tiny.model, path, TOKENS)
    before = path.read_bytes()
    assert complete(tiny.model, path, TOKENS[:100], n_ctx=128) == 99
    assert complete(tiny.model, path, [*TOKENS[:100], 5, 6, 7]) == 100
    assert path.read_bytes() == before
    other = random_tokens(20, seed=1)
    assert [complete(tiny.model, path, other) for _ in range(2)] == [0, 19]


def test_tokens_at_positions_of_their_own_survive_an_llm_that_cannot_use_them(tiny, tmp_path):
    context = tiny.model.context(256)
    path = tmp_path / "cache"
    context.eval(TOKENS[:100], positions=[*range(50), *range(70, 120)])
    context.save(path)
    before = path.read_bytes()
    syclama.LLM(tiny.model, prompt_cache=path).close()
    assert path.read_bytes() == before


def fingerprint(path):
    """Compute a model's fingerprint independently. Files that users keep depend on it staying the same."""
    reader = gguf.GGUFReader(path)
    digests = []
    keys = sorted(f"{key}={field.contents()}" for key, field in reader.fields.items() if key.startswith("llama."))
    for tensor in reader.tensors:
        digests.append(f"{tensor.name} f32 {tensor.data.shape}".encode() + hashlib.sha256(tensor.data).digest())
    return hashlib.sha256("\n".join(keys).encode() + b"".join(sorted(digests))).hexdigest()


def test_the_file_is_version_2_as_documented(tiny, tmp_path):
    context = tiny.model.context(64, "q8_0", "f16", rotate_kv=False)
    context.eval(TOKENS[:3])
    context.save(tmp_path / "cache")
    reader = gguf.GGUFReader(tmp_path / "cache")
    tensors = {t.name: t.data for t in reader.tensors}
    facts = {k: f.contents() for k, f in reader.fields.items()}
    assert list(tensors) == ["tokens", "blk.0.kv", "blk.1.kv", "checksum"]
    assert [facts[f"syclama-prompt-cache.{key}"] for key in ("version", "length", "flags", "model")] == [
        2,
        3,
        "-ctk q8_0 -ctv f16 --no-kv-rotate",
        fingerprint(tiny.path),
    ]
    assert tensors["tokens"].tolist() == [TOKENS[:3], [0, 1, 2]]
    summed_bytes = b"".join(data.tobytes() for data in list(tensors.values())[:3])
    assert zlib.crc32(summed_bytes, 3) == tensors["checksum"].view(np.uint32)[0]
    layer = tiny.reference(torch.tensor([TOKENS[:3]])).past_key_values.layers[0]
    k, v = np.split(tensors["blk.0.kv"].view(np.uint8), [68], axis=2)
    keys = (
        gguf.dequantize(k.copy(), gguf.GGMLQuantizationType.Q8_0).reshape(3, 2, 32, 2).swapaxes(2, 3).reshape(3, 2, 64)
    )
    assert worst_nmse(keys, layer.keys[0].numpy().swapaxes(0, 1)) < 1e-3
    assert worst_nmse(v.copy().view(np.float16).astype(np.float32), layer.values[0].numpy().swapaxes(0, 1)) < 1e-5

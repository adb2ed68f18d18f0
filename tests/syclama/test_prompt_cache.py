"""Saving and restoring a context, from Python and with --prompt-cache."""

import hashlib
import re
import zlib

import gguf
import numpy as np
import pytest
import torch

import gguf_io
import syclama
from tests.support.models import PROSE, edited_copy, random_tokens, worst_nmse

TOKENS = random_tokens(230)


@pytest.mark.parametrize("name", ["qwen2", "gemma4", "qwen35"])
def test_a_restored_context_gives_the_same_logits(family, tmp_path, name):
    model, path = syclama.load(family(name)[0]), tmp_path / "cache"
    saved, restored = model.context(300, "q8_0", "q4_0"), model.context(256, "q8_0", "q4_0", n_ubatch=16)
    saved.eval(TOKENS[:200], positions=range(5, 205))
    list(saved.generate([9], max_tokens=3, seed=0))
    saved.save(path)
    restored.eval([1, 2, 3])
    restored.restore(path)
    assert restored.tokens == saved.tokens and restored._engine.length() == 203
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
    context, path = tiny.model.context(256), tmp_path / "cache"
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
    newer = edited_copy(path, tmp_path / "newer", {"syclama-prompt-cache.version": 3}).read_bytes()
    for contents, fault in [
        (b"", "not a whole prompt cache"),
        (b"my notes, which I need to keep", "not a whole prompt cache"),
        (good[:-5000], "not a whole prompt cache"),
        (good[:-5000] + bytes([good[-5000] ^ 4]) + good[-4999:], "checksum is wrong"),
        (tiny.path.read_bytes(), "not a prompt cache"),
        (newer, "version 3"),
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
    context, path = tiny.model.context(256), tmp_path / "cache"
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

    cache, (expected, count) = ("--prompt-cache", tmp_path / "cache"), run(text)
    assert [run(text, *cache), run(text, *cache)] == [(expected, count), (expected, again)]
    longer, evaluated = run(text + " and then", *cache)
    assert longer == run(text + " and then")[0] and evaluated < 16
    assert run(text[:300], *cache)[0] == run(text[:300])[0]


def fingerprint(path):
    """Files that users keep depend on this staying the same."""
    reader, digests = gguf.GGUFReader(path), []
    keys = sorted(f"{key}={field.contents()}" for key, field in reader.fields.items() if key.startswith("llama."))
    for tensor in reader.tensors:
        digests.append(f"{tensor.name} f32 {tensor.data.shape}".encode() + hashlib.sha256(tensor.data).digest())
    return hashlib.sha256("\n".join(keys).encode() + b"".join(sorted(digests))).hexdigest()


def test_the_file_is_version_2_as_documented(tiny, tmp_path):
    context = tiny.model.context(64, "q8_0", "f16", rotate_kv=False)
    context.eval(TOKENS[:3])
    context.save(tmp_path / "cache")
    reader = gguf.GGUFReader(tmp_path / "cache")
    tensors, facts = {t.name: t.data for t in reader.tensors}, {k: f.contents() for k, f in reader.fields.items()}
    assert list(tensors) == ["tokens", "blk.0.kv", "blk.1.kv", "checksum"]
    assert [facts[f"syclama-prompt-cache.{key}"] for key in ("version", "length", "flags", "model")] == [
        2,
        3,
        "-ctk q8_0 -ctv f16 --no-kv-rotate",
        fingerprint(tiny.path),
    ]
    assert tensors["tokens"].tolist() == [TOKENS[:3], [0, 1, 2]]
    assert (
        zlib.crc32(b"".join(data.tobytes() for data in list(tensors.values())[:3]), 3)
        == tensors["checksum"].view(np.uint32)[0]
    )
    layer = tiny.twin(torch.tensor([TOKENS[:3]])).past_key_values.layers[0]
    k, v = np.split(tensors["blk.0.kv"].view(np.uint8), [68], axis=2)
    keys = (
        gguf.dequantize(k.copy(), gguf.GGMLQuantizationType.Q8_0).reshape(3, 2, 32, 2).swapaxes(2, 3).reshape(3, 2, 64)
    )
    assert worst_nmse(keys, layer.keys[0].numpy().swapaxes(0, 1)) < 1e-3
    assert worst_nmse(v.copy().view(np.float16).astype(np.float32), layer.values[0].numpy().swapaxes(0, 1)) < 1e-5

"""A file that cannot run gets one line that names it and its fault, from each command and from Python."""

import struct

import numpy as np
import pytest

import syclama
from tests.support.models import edited_copy


@pytest.fixture
def assert_refused(cli):
    def check(path, fault):
        with pytest.raises(syclama.Error, match=fault) as raised:
            syclama.load(path)
        message = str(raised.value)
        assert message.startswith(f"{path}: ") and message.isprintable()
        assert cli("run", "-m", path, "-p", "text") == cli("plan", "-m", path) == (1, "", f"error: {message}\n")

    return check


def test_missing_and_foreign_files(assert_refused, tiny, tmp_path):
    assert_refused(tmp_path / "absent.gguf", "no such file")
    assert_refused(tiny.path.parent, "folder")
    assert_refused(tiny.path.parent / "model.safetensors", "not a GGUF file")


@pytest.mark.parametrize("size", [10, 1000, 1_000_000, -1])
def test_a_truncated_file(assert_refused, tiny, tmp_path, size):
    path = tmp_path / "cut.gguf"
    path.write_bytes(tiny.path.read_bytes()[:size])
    assert_refused(path, "truncated")


@pytest.mark.parametrize(
    ("skip", "replacement", "fault"),
    [
        (4, struct.pack("<Q", 0), "zero dimension"),
        (4, struct.pack("<Q", 2**40), "ends at byte"),
        (4, struct.pack("<2Q", 2**32, 2**32), "ends at byte"),
        (20, struct.pack("<I", 99), "unknown type 99"),
    ],
    ids=["zero", "huge", "overflowing", "type"],
)
def test_a_damaged_tensor_entry(assert_refused, tiny, tmp_path, skip, replacement, fault):
    contents = bytearray(tiny.path.read_bytes())
    name = b"token_embd.weight"
    start = contents.index(name) + len(name) + skip
    contents[start : start + len(replacement)] = replacement
    (tmp_path / "damaged.gguf").write_bytes(contents)
    assert_refused(tmp_path / "damaged.gguf", fault)


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("general.architecture", "mamba", "architecture 'mamba' is not supported; supported are .*llama"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", "two", "llama.block_count is a string"),
        ("llama.block_count", 0, "llama.block_count is 0"),
        ("llama.block_count", 1, "tensor blk.1."),
        ("llama.block_count", 2**31 - 1, "blk.2.attn_norm.weight is missing"),
        ("llama.embedding_length", np.uint64(2**63), "llama.embedding_length is 9223372036854775808"),
        ("llama.feed_forward_length", 128, r"has shape \(256, 128\), where the metadata implies \(128, 128\)"),
        ("llama.attention.head_count_kv", 3, "4 heads do not divide among 3"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.rope.dimension_count", 128, "128 of a head's 64"),
        ("llama.rope.scaling.type", "cubic", "scaling 'cubic' is not supported"),
    ],
)
def test_bad_metadata(assert_refused, tiny, tmp_path, key, value, fault):
    assert_refused(edited_copy(tiny.path, tmp_path / "edited.gguf", {key: value}), fault)


@pytest.mark.parametrize(
    ("name", "entry", "fault"),
    [
        ("output_norm.weight", None, "output_norm.weight is missing"),
        ("blk.0.ffn_down.weight", ("q8_k", (128, 256), np.zeros(128 * 292, np.uint8)), "type q8_k; supported are"),
        ("output_norm.weight", ("i32", (128,), np.zeros(128, np.int32)), "type i32, and must be f32, f16 or bf16"),
        ("token_embd.weight", ("f32", (128,), np.zeros(128, np.float32)), r"token_embd.weight has shape \(128,\)"),
        ("blk.0.unheard_of.bias", ("f32", (8,), np.zeros(8, np.float32)), "unheard_of.bias belongs to a variant"),
    ],
)
def test_bad_tensors(assert_refused, tiny, tmp_path, name, entry, fault):
    assert_refused(edited_copy(tiny.path, tmp_path / "edited.gguf", tensors={name: entry}), fault)


def test_weights_that_are_not_numbers_generate_nothing(cli, tiny, tmp_path):
    norm = {"output_norm.weight": ("f32", (128,), np.full(128, np.nan, np.float32))}
    status, out, err = cli("run", "-m", edited_copy(tiny.path, tmp_path / "nan.gguf", tensors=norm), "-p", "text")
    assert (status, out) == (1, "")
    assert err.endswith("the model file may be damaged\n")

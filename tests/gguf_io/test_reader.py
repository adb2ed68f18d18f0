"""Tests the GGUF reader against the `gguf` library, and on damaged and split files."""

import os
import random
import re
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from gguf_io import FileError, layout, read


def library_file(path, alignment=None):
    """Have the `gguf` library write a file with every kind of value and several tensor types."""
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{name}")(name, -7 if name.startswith("int") else 200)
    writer.add_bool("flag", True)
    writer.add_string("text", "naïve 🦙")
    for key, values in {
        "words": ["a", "", "日本", "x" * 300],
        "ints": [1, -2],
        "floats": [0.5],
        "bools": [True],
    }.items():
        writer.add_array(key, values)
    values = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)
    writer.add_tensor("one.f32", values[0, 0, :5])
    writer.add_tensor("two.f16", values[0].astype(np.float16))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("tri.q80", gguf.quantize(values, q8_0), raw_dtype=q8_0)
    writer.add_tensor(
        "end.q4k", np.arange(288).astype(np.uint8).reshape(2, 144), raw_dtype=gguf.GGMLQuantizationType.Q4_K
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def sample(tmp_path):
    return library_file(tmp_path / "sample.gguf")


def patch(path, after, skip, replacement):
    """Overwrite the bytes that start `skip` bytes past the first occurrence of `after`."""
    contents = bytearray(path.read_bytes())
    start = contents.index(after) + len(after) + skip
    contents[start : start + len(replacement)] = replacement
    path.write_bytes(contents)


def assert_refused(path, message):
    with pytest.raises(FileError, match=message) as raised:
        read(path)
    assert str(raised.value).startswith(f"{path}: ") and str(raised.value).isprintable()


def test_tables_equal_the_librarys():
    theirs = {int(kind): (kind.name.lower(), *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
    newer_than_the_library = {42: ("q2_0", 64, 18), 43: ("f8_e4m3", 1, 1)}  # These sizes are from ggml's source.
    assert newer_than_the_library | theirs == layout.TENSOR_TYPES
    assert {kind.name: int(kind) for kind in layout.TokenType} == {kind.name: int(kind) for kind in gguf.TokenType}


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (2, None), (2, 256), (3, 8), (3, 4096)])
def test_agrees_with_the_librarys_reader(tmp_path, version, alignment):
    path = library_file(tmp_path / "model.gguf", alignment)
    patch(path, b"GGUF", 0, struct.pack("<I", version))
    ours = read(path)
    theirs = gguf.GGUFReader(path)

    expected = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: ours.require(key, type(value)) for key, value in expected.items()} == expected
    assert list(ours.metadata) == list(expected)
    assert ours.metadata["ints"].dtype == np.int32
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        info = ours.tensors[tensor.name]
        assert (info.type, info.shape) == (tensor.tensor_type.name.lower(), tuple(tensor.shape[::-1]))
        assert info.nbytes == tensor.n_bytes
        assert info.data.tobytes() == tensor.data.tobytes()
        assert not info.data.flags.writeable


def test_typed_access(sample):
    file = read(sample)
    assert file.get("absent", int, None) is None
    assert type(file.get("uint32", float, 0.0)) is float
    with pytest.raises(FileError, match=r"sample\.gguf: key absent is missing"):
        file.require("absent", int)
    for key, kind in [("flag", int), ("float32", int), ("ints", int), ("text", list), ("uint8", bool), ("words", str)]:
        with pytest.raises(FileError, match=rf"sample\.gguf: key {key} is an? \w+, and should be"):
            file.get(key, kind, None)


def resident_bytes(path):
    mapping = Path("/proc/self/smaps").read_text().split(str(path))[1]
    return int(re.search(r"Rss:\s+(\d+) kB", mapping)[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told to release them")
def test_weights_are_resident_only_between_use_and_release(smollm_gguf, tmp_path):
    # A name of its own tells this mapping from those that other tests hold.
    path = tmp_path / "mapped.gguf"
    path.hardlink_to(smollm_gguf("f16"))
    tensor = read(path).tensors["token_embd.weight"]
    assert resident_bytes(path) < tensor.nbytes / 4
    checksum = tensor.data.sum()
    assert resident_bytes(path) >= tensor.nbytes
    tensor.release()
    assert resident_bytes(path) < tensor.nbytes / 4
    assert tensor.data.sum() == checksum
    path.unlink()


def test_things_that_are_not_gguf_files(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<!DOCTYPE html>\n")
    assert_refused(tmp_path / "absent", "No such file|not found|cannot find")
    assert_refused(tmp_path, "folder")
    assert_refused(tmp_path / "empty", "is empty")
    assert_refused(tmp_path / "page", "not a GGUF file")
    if sys.platform == "linux":
        os.mkfifo(tmp_path / "pipe")
        assert_refused(tmp_path / "pipe", "not a regular file")


def u32(*values):
    return struct.pack(f"<{len(values)}I", *values)


def u64(*values):
    return struct.pack(f"<{len(values)}Q", *values)


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, u32(1), "version 1"),
        (b"GGUF", 4, u64(2**63), "claims 9223372036854775808 tensors"),
        (b"GGUF", 12, u64(2**40), "claims 1099511627776 keys"),
        (b"GGUF", 20, u64(2**31), "a name of 2147483648 bytes"),
        (b"text", 0, u32(13), "key text has the unsupported value type 13"),
        (b"text", 4, u64(2**64 - 1), "ends inside key text"),
        (b"words", 4, u32(9), "unsupported value type 9"),
        (b"words", 8, u64(2**61), "key words claims"),
        (b"ints", 8, u64(2**20), "ends inside key ints"),
        (b"float64", -2, b"32", "key float32 appears twice"),
        (b"two.f16", -7, b"one.f32", "tensor one.f32 appears twice"),
        (b"two.f16", -7, b"tw\no\x1b16" + u32(0), "0 dimensions"),
        (b"two.f16", 0, u32(2**31), "2147483648 dimensions"),
        (b"two.f16", 4, u64(0), "zero dimension"),
        (b"two.f16", 4, u64(2**40), "ends at byte"),
        (b"two.f16", 4, u64(2**32, 2**32), "ends at byte"),
        (b"two.f16", 20, u32(4), "tensor two.f16 has the unknown type 4"),
        (b"two.f16", 24, u64(33), "not aligned"),
        (b"two.f16", 24, u64(0), "overlaps"),
        (b"two.f16", 24, u64(2**64 - 32), "ends at byte"),
        (b"tri.q80", 4, u64(48), "rows of 48 values, and q8_0 needs a multiple of 32"),
    ],
)
def test_damage_is_named(sample, after, skip, replacement, message):
    patch(sample, after, skip, replacement)
    assert_refused(sample, message)


@pytest.mark.parametrize("value", [u32(4, 0), u32(4, 24), u32(6) + struct.pack("<f", 32)])
def test_bad_alignment(tmp_path, value):
    path = library_file(tmp_path / "model.gguf", 64)
    patch(path, b"general.alignment", 0, value)
    assert_refused(path, "general.alignment")


def test_a_huge_length_in_a_huge_file_allocates_nothing(sample):
    patch(sample, b"text", 4, u64(2**30))
    os.truncate(sample, 2**31)
    tracemalloc.start()
    try:
        assert_refused(sample, "key text takes the header past 256 MiB")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_every_truncation_is_refused(sample):
    for size in reversed(range(sample.stat().st_size)):
        os.truncate(sample, size)
        assert_refused(sample, "truncated|not a GGUF file|empty")


def test_random_damage_is_refused_or_harmless(sample):
    original = sample.read_bytes()
    rng = random.Random(0)
    header_bytes = gguf.GGUFReader(sample).data_offset
    refused = 0
    for _ in range(2000):
        noise = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(8)])
        with sample.open("r+b") as file:
            file.write(original)
            file.seek(rng.randrange(header_bytes))
            file.write(noise)
        try:
            tensors = read(sample).tensors.values()
        except FileError as error:
            assert str(error).startswith(f"{sample}: ") and str(error).isprintable()
            refused += 1
        else:
            assert all(0 < tensor.nbytes == tensor.data.size for tensor in tensors)
    assert 500 < refused < 2000


@pytest.fixture
def split(llama_cpp, sample):
    def run(*options):
        command = [llama_cpp("llama-gguf-split"), *options, sample, sample.with_name("part")]
        subprocess.run(command, check=True, capture_output=True)
        return sorted(sample.parent.glob("part-*"))

    return run


def contents_of(file):
    return [(name, tensor.type, tensor.shape, tensor.data.tobytes()) for name, tensor in file.tensors.items()]


@pytest.mark.parametrize(
    ("options", "count"), [(["1"], 4), (["3"], 2), (["2", "--no-tensor-first-split"], 3), (["100"], 1)]
)
def test_the_first_part_gives_the_whole_model(sample, split, options, count):
    parts = split("--split-max-tensors", *options)
    file = read(parts[0])
    assert (len(parts), file.path, file.metadata["text"]) == (count, parts[0], "naïve 🦙")
    assert contents_of(file) == contents_of(read(sample))


def test_parts_that_were_merged_again(llama_cpp, sample, split):
    first = split("--split-max-tensors", "2")[0]
    merged = sample.with_name("merged.gguf")
    subprocess.run([llama_cpp("llama-gguf-split"), "--merge", first, merged], check=True, capture_output=True)
    assert contents_of(read(merged)) == contents_of(read(sample))


def test_faults_among_parts_are_named(sample, split):
    first, second, third, _ = split("--split-max-tensors", "1")

    def assert_third_refused(message):
        with pytest.raises(FileError, match=rf"^{re.escape(str(third))}: .*{message}"):
            read(first)

    assert_refused(second, "part 2 of 4; give the first, whose name ends in -00001-of-00004.gguf")
    for name in ("renamed.gguf", "renamed-00001-of-00003.gguf", "renamed-00002-of-00004.gguf"):
        first.with_name(name).hardlink_to(first)
        assert_refused(first.with_name(name), "its name must end in -00001-of-00004.gguf")
    patch(first, b"split.tensors.count", 4, u32(5))
    with pytest.raises(FileError, match="not part 2"):
        read(first)
    patch(first, b"split.tensors.count", 4, u32(4))
    patch(third, b"tri.q80", -7, b"one.f32")
    assert_third_refused("tensor one.f32 is also in an earlier part")
    os.truncate(third, 200)
    assert_third_refused("truncated")
    for foreign in (second, sample):
        third.write_bytes(foreign.read_bytes())
        assert_third_refused("not part 3")
    third.unlink()
    assert_third_refused("part 3 of 4 is missing")


def test_parts_that_hold_too_few_tensors(split):
    parts = split("--split-max-tensors", "2")
    for part in parts:
        patch(part, b"split.tensors.count", 4, u32(5))
    assert_refused(parts[0], "hold 4 tensors, and the model has 5")

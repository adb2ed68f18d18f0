"""Tests that the GGUF writer agrees with the `gguf` library, and never damages an existing file."""

import os
import signal
import stat
import sys
import weakref

import gguf
import numpy as np
import pytest

from gguf_io import FileError, LazyTensor, read, write

METADATA = {"general.architecture": "llama"}


def ones(name, length=5):
    return LazyTensor(name, "f32", (length,), lambda: np.ones(length, np.float32))


@pytest.fixture
def existing(tmp_path):
    """Yield an output file that exists already, and check afterwards that it is unchanged and alone."""
    path = tmp_path / "model.gguf"
    path.write_bytes(b"precious")
    yield path
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"precious"


@pytest.mark.parametrize("alignment", [32, 256])
def test_the_library_reads_what_was_written(tmp_path, alignment):
    cases = {
        "general.alignment": (alignment, ["UINT32"]),
        "negative": (-1, ["INT32"]),
        "number": (0.5, ["FLOAT32"]),
        "flag": (False, ["BOOL"]),
        "short": (np.uint16(3), ["UINT16"]),
        "text": ("é", ["STRING"]),
        "words": (["a", "b"], ["ARRAY", "STRING"]),
        "ints": ([1, 2], ["ARRAY", "INT32"]),
        "scores": (np.array([1.5], np.float32), ["ARRAY", "FLOAT32"]),
    }
    values = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    tensors = [
        ones("vector"),
        LazyTensor("blocks", "q4_0", (3, 64), lambda: blocks),
        LazyTensor("strided", "f32", (64, 3), lambda: values.T),
    ]
    write(tmp_path / "model.gguf", METADATA | {key: value for key, (value, _) in cases.items()}, tensors)

    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    for key, (value, types) in cases.items():
        assert np.array_equal(reader.fields[key].contents(), value)
        assert [kind.name for kind in reader.fields[key].types] == types
    for tensor, found in zip(tensors, reader.tensors, strict=True):
        assert (found.name, found.tensor_type.name.lower(), tuple(found.shape[::-1])) == tensor[:3]
        np.testing.assert_array_equal(found.data, tensor.produce())


def test_holds_one_tensor_at_a_time(tmp_path):
    produced = []

    def produce():
        assert all(reference() is None for reference in produced)
        values = np.ones(8, np.float32)
        produced.append(weakref.ref(values))
        return values

    write(tmp_path / "model.gguf", METADATA, (LazyTensor(name, "f32", (8,), produce) for name in "abc"))
    assert len(produced) == 3


def test_interruption_keeps_the_old_file(existing):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(existing, METADATA, [ones("a"), LazyTensor("b", "f32", (1,), interrupt)])


@pytest.mark.parametrize("room", [16, 4096])
def test_running_out_of_room_keeps_the_old_file(existing, room):
    resource = pytest.importorskip("resource")
    # Python ignores this signal, but the kernel compiler, once it has run, reports it as a crash.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FileError, match=r"model\.gguf: cannot write it: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            write(existing, METADATA, [ones("a", 4096)])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_data_of_the_wrong_size_keeps_the_old_file(existing):
    with pytest.raises(ValueError, match="a is 40 bytes"):
        write(existing, METADATA, [LazyTensor("a", "f32", (5,), lambda: np.ones(5))])


def test_a_read_only_file_is_not_replaced(existing):
    existing.chmod(0o444)
    with pytest.raises(FileError, match="read-only"):
        write(existing, METADATA, [ones("a")])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_that_is_replaced_keeps_its_permissions_and_is_private_meanwhile(tmp_path, mode):
    path = tmp_path / "model.gguf"
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()

    def produce():
        (partial,) = tmp_path.glob("*.part")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
        return np.ones(1, np.float32)

    write(path, METADATA, [LazyTensor("a", "f32", (1,), produce)])
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert read(path).tensors.keys() == {"a"}


def test_unwritable_outputs(tmp_path):
    with pytest.raises(FileError, match="is a folder"):
        write(tmp_path, METADATA, [])
    with pytest.raises(FileError, match="cannot write it: No such file"):
        write(tmp_path / "absent" / "model.gguf", METADATA, [])


def test_a_file_that_is_open_can_be_replaced_and_its_reader_keeps_the_old_one(tmp_path):
    path = tmp_path / "модель 模型.gguf"
    write(path, METADATA, [ones("old")])
    old = read(path).tensors["old"]
    write(path, METADATA, [ones("new", 9)])
    assert read(path).tensors.keys() == {"new"}
    assert old.read().tobytes() == old.data.tobytes() == np.ones(5, np.float32).tobytes()
    del old
    write(path, METADATA, [])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="links take a privilege")
def test_writes_through_a_link(tmp_path):
    (tmp_path / "link.gguf").symlink_to("real.gguf")
    write(tmp_path / "link.gguf", METADATA, [ones("a")])
    assert (tmp_path / "link.gguf").is_symlink()
    assert gguf.GGUFReader(tmp_path / "real.gguf").tensors[0].name == "a"

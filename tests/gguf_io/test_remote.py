"""Tests planning from a repository's header, on a mock of the hub. Nothing may be downloaded or stored."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest

import gguf_io
from gguf_io import FileError, LazyTensor, remote, transfer
from syclama.cli import main
from tests.support.hub import REPO, MockHub

NAME = "m-Q4_0.gguf"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Write a file whose header takes several requests, and whose small tensors lie behind a large one."""
    path = tmp_path_factory.mktemp("remote") / NAME
    metadata = {"general.architecture": "llama", "tokens": [f"é{n}" for n in range(20_000)], "types": [1] * 20_000}
    tensors = [LazyTensor("large", "f32", (4 << 20,), lambda: np.zeros(4 << 20, np.float32))]
    tensors += [LazyTensor(f"blk.{n}.scale", "f32", (3,), lambda n=n: np.float32([n, 2, 3])) for n in range(3)]
    gguf_io.write(path, metadata, tensors)
    return path


@pytest.fixture
def served(hub, large, monkeypatch):
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 100_001)
    hub.files = {NAME: large.read_bytes()}
    return hub


def stored_files():
    return [path for folder in ("cache", "huggingface") for path in Path(folder).rglob("*") if path.is_file()]


def assert_describes(file, path):
    local = gguf_io.read(path)
    np.testing.assert_equal(dict(file.metadata), dict(local.metadata))
    assert [repr(tensor) for tensor in file.tensors.values()] == [repr(tensor) for tensor in local.tensors.values()]
    for name in ("blk.1.scale", "blk.2.scale"):
        assert np.array_equal(file.tensors[name].read(), local.tensors[name].read())
        assert np.array_equal(file.tensors[name].read(4, 4), local.tensors[name].read(4, 4))
    assert not stored_files()


def test_only_the_header_and_the_tensors_that_are_read_are_fetched(served, large):
    file = gguf_io.inspect(REPO)
    assert_describes(file, large)
    assert served.bytes_sent[NAME] < 1 << 20
    n_requests = len(served.requests)
    file.tensors["blk.0.scale"].read()
    assert len(served.requests) == n_requests


def test_the_vocabulary_is_passed_over(hub, tmp_path):
    tokens = [f"\n\0é{n}" * (100 if n % 1000 == 7 else 1) for n in range(9_001)] + [""]
    metadata = {"general.architecture": "llama", "tokenizer.ggml.tokens": tokens, "after": "it"}
    gguf_io.write(tmp_path / NAME, metadata, [])
    hub.files = {NAME: (tmp_path / NAME).read_bytes()}
    for name in (REPO, tmp_path / NAME):
        assert gguf_io.inspect(name).metadata == metadata | {"tokenizer.ggml.tokens": []}
    hub.files[NAME] = hub.files[NAME][:100_000]
    with pytest.raises(FileError, match=r"ends inside key tokenizer\.ggml\.tokens"):
        gguf_io.inspect(REPO)


def test_a_lost_connection_and_a_busy_server_are_tried_again(served, large, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    served.cuts[NAME] = [1000]
    served.refusals["GET"] = [(503, {})]
    assert_describes(gguf_io.inspect(REPO), large)


def test_a_redirect_is_followed_without_the_token(served, large, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "secret")
    with MockHub() as cdn:
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        cdn.files = served.files
        served.cdn = cdn
        try:
            assert_describes(gguf_io.inspect(REPO), large)
        finally:
            cdn.shutdown()
    assert set(served.tokens) == {"Bearer secret"}
    assert set(cdn.tokens) == {None}
    assert cdn.bytes_sent[NAME] < 1 << 20


def test_a_server_that_ignores_ranges_is_read_only_near_the_start(served, large, monkeypatch):
    served.honours_ranges = False
    served.handle_error = lambda *_: None  # It finds its connections closed.
    assert_describes(gguf_io.inspect(REPO), large)
    monkeypatch.setattr(transfer, "MAX_SKIPPED_BYTES", 1 << 20)
    file = gguf_io.inspect(REPO)
    with pytest.raises(FileError, match=r"cannot send a part of m-Q4_0\.gguf; use `syclama pull`"):
        file.tensors["blk.0.scale"].read()


def test_a_split_model(hub, parts):
    hub.files = parts
    assert list(gguf_io.inspect(f"{REPO}:q8_0").tensors) == ["t0", "t1", "t2"]
    hub.files.popitem()
    with pytest.raises(FileError, match="lacks Q8_0/m-Q8_0-00003-of-00003"):
        gguf_io.inspect(f"{REPO}:q8_0")


@pytest.mark.parametrize(
    ("length", "message"),
    [(0, "not a GGUF file"), (3, "not a GGUF file"), (200_000, "ends inside key tokens"), (1 << 20, "truncated")],
)
def test_a_damaged_file(served, length, message):
    served.files[NAME] = served.files[NAME][:length]
    with pytest.raises(FileError, match=f"m-Q4_0.gguf: .*{message}"):
        gguf_io.inspect(REPO)


def test_a_gated_repository(served):
    served.gated = True
    with pytest.raises(FileError, match="gated"):
        gguf_io.inspect(REPO)


def test_a_checkpoint_is_not_converted(hub):
    hub.files = {"config.json": b"{}", "model.safetensors": b""}
    with pytest.raises(FileError, match="no GGUF file to read; `syclama pull`"):
        gguf_io.inspect(REPO)
    assert not hub.bytes_sent


@pytest.mark.parametrize("flags", [f"-hf {REPO}:q4_0 -hfd {REPO}", f"-m {REPO} -md {REPO}"])
def test_the_plan_is_that_of_the_downloaded_model(hub, model, capsys, flags):
    def plan():
        assert main(["plan", *flags.split(), "--for", "Arc B570", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    hub.files = {NAME: model}
    from_header = plan()
    assert from_header["parts"][-1]["part"] == "draft model"
    assert not stored_files()
    gguf_io.fetch(REPO)
    hub.requests.clear()
    assert plan() == from_header
    assert not hub.requests


def test_a_model_that_reads_small_tensors_as_it_is_declared(hub, family, capsys, monkeypatch):
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 1)
    path = family("gemma4")[0]
    hub.files = {NAME: path.read_bytes()}
    outputs = []
    for name in (REPO, str(path)):
        assert main(["plan", "-m", name, "--for", "b580", "-ot", "ffn_up=CPU", "--json"]) == 0
        outputs.append([part["total_bytes"] for part in json.loads(capsys.readouterr().out)["parts"]])
    assert outputs[0] == outputs[1]
    assert hub.bytes_sent[NAME] < path.stat().st_size / 2

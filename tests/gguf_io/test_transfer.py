"""Tests downloads through outages, rate limits and interruptions."""

import struct
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gguf_io
from gguf_io import FileError, LazyTensor, fetch, read, write
from syclama.cli import main
from tests.support.hub import REPO, MockHub, cached_models

pytestmark = pytest.mark.usefixtures("hub", "waits")

NAME = "m-Q4_0.gguf"
FOR_GOOD = 100  # No client retries this many failures.


@pytest.fixture
def waits(monkeypatch):
    """Record the pauses between tries, and skip them."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def fail_at(hub, name, offset):
    """Try to fetch through an outage that starts at `offset`, and then end the outage."""
    hub.cuts[name] = [offset] * FOR_GOOD
    with pytest.raises(FileError, match="cannot download"):
        fetch(REPO)
    hub.cuts.clear()


def files_on_disk():
    return sorted(path.name for path in Path("cache/syclama/models").rglob("*") if path.is_file())


@pytest.mark.parametrize("name", [NAME, "model.safetensors"])
def test_the_next_fetch_resumes_after_an_outage(hub, model, checkpoint, name):
    hub.files = {NAME: model} if name == NAME else checkpoint
    data = hub.files[name]
    fail_at(hub, name, len(data) * 35 // 40)
    assert cached_models() == []
    path = fetch(REPO)
    assert hub.bytes_sent[name] == len(data)
    [downloaded] = [path] if name == NAME else Path("huggingface").glob(f"*/snapshots/*/{name}")
    assert downloaded.read_bytes() == data
    assert files_on_disk() == [".listing", path.name]


def test_a_fetch_goes_on_for_as_long_as_bytes_arrive(hub, model):
    hub.files = {NAME: model}
    hub.cuts[NAME] = list(range(1000, 30000, 1000))
    assert fetch(REPO).read_bytes() == model
    assert hub.bytes_sent[NAME] == len(model)


def test_the_next_fetch_resumes_after_ctrl_c(hub, model):
    def interrupt(what, done, total):
        raise KeyboardInterrupt

    hub.files = {NAME: model}
    hub.cuts[NAME] = [5000]
    with pytest.raises(KeyboardInterrupt):
        fetch(REPO, interrupt)
    hub.bytes_sent.clear()
    assert fetch(REPO).read_bytes() == model
    assert hub.bytes_sent[NAME] < len(model)


@pytest.mark.parametrize("change", ["replaced", "damaged on disk", "no ranges"])
def test_bytes_that_cannot_be_continued_are_fetched_again(hub, model, change):
    hub.files = {NAME: model}
    fail_at(hub, NAME, len(model) - 100)
    [partial] = Path("cache").rglob(f"{NAME}*")
    if change == "replaced":
        hub.files[NAME] = model[:-1000] + bytes(1000)
    elif change == "damaged on disk":
        partial.write_bytes(model[:-1000] + bytes(900))
    else:
        hub.honours_ranges = False
    assert fetch(REPO).read_bytes() == hub.files[NAME]
    assert files_on_disk() == [".listing", NAME]


def test_a_finished_part_is_kept_unless_it_was_replaced(hub, parts):
    hub.files = parts
    first, second, third = parts
    fail_at(hub, third, 10)
    hub.files[second] = parts[second][:-4] + struct.pack("<f", 1)
    assert read(fetch(REPO)).tensors["t1"].data.view(np.float32)[-1] == 1
    assert hub.bytes_sent[first] == len(parts[first])


def test_a_file_too_large_for_one_response_comes_in_ranges(hub, model, monkeypatch):
    monkeypatch.setattr("gguf_io.transfer.MAX_RESPONSE_BYTES", len(model) // 3 + 1)
    hub.files = {NAME: model}
    assert fetch(REPO).read_bytes() == model
    assert hub.bytes_sent[NAME] == len(model)
    assert hub.requests.count(f"/{REPO}/resolve/main/{NAME}") == 1 + 3  # HEAD, and then the ranges


def test_a_cdn_gets_the_range_and_not_the_token(hub, model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    with MockHub() as cdn:
        threading.Thread(target=cdn.serve_forever, args=(0.01,), daemon=True).start()
        hub.cdn = cdn
        hub.files = cdn.files = {NAME: model}
        cdn.cuts[NAME] = [5000]
        try:
            assert fetch(REPO).read_bytes() == model
        finally:
            cdn.shutdown()
    assert cdn.bytes_sent[NAME] == len(model)
    assert set(hub.tokens) == {"Bearer hf_made_up"}
    assert set(cdn.tokens) == {None}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("step", ["listing", "HEAD", "GET"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_transient_http_error_is_retried(hub, model, checkpoint, kind, step, status):
    hub.files = {NAME: model} if kind == "gguf" else checkpoint
    hub.refusals[step] = [(status, {})]
    assert "output.weight" in read(fetch(REPO)).tensors
    assert hub.refusals[step] == []


@pytest.mark.parametrize("headers", [{"Retry-After": "42"}, {"RateLimit": '"api";r=0;t=42'}])
def test_the_wait_is_the_one_that_the_hub_asks_for(hub, model, waits, caplog, headers):
    hub.files = {NAME: model}
    hub.refusals["listing"] = [(429, headers)]
    fetch(REPO)
    assert waits == [42]
    assert "trying again in 42 s" in caplog.text


@pytest.mark.parametrize(
    ("status", "headers", "longest"), [(429, {}, 20), (429, {"Retry-After": "86400"}, 0), (400, {}, 0)]
)
def test_a_lasting_http_error_ends_in_one_line(hub, model, waits, status, headers, longest):
    hub.files = {NAME: model}
    hub.refusals["GET"] = [(status, headers)] * FOR_GOOD
    with pytest.raises(FileError, match=f"Hugging Face answered {status}"):
        fetch(REPO)
    assert sum(waits) <= longest


def test_rm_frees_an_unfinished_download_and_spares_another_models(hub, model):
    hub.files = {"m-Q4_K_M.gguf": model, "m-Q8_0.gguf": model}
    fail_at(hub, "m-Q4_K_M.gguf", 5000)
    fetch(f"{REPO}:Q8_0")
    assert [each.name for each in gguf_io.stored_models()] == [f"{REPO}:Q8_0"]
    assert gguf_io.remove(f"{REPO}:Q8_0") == len(model)
    assert gguf_io.remove(f"{REPO}:Q4_K_M") == 5000
    assert files_on_disk() == []


@pytest.mark.parametrize("message", ["unknown type 139", "version 4"])
def test_a_file_that_we_cannot_run_is_kept(hub, tmp_path, capsys, message):
    tensor = LazyTensor("weight", "f32", (8,), lambda: np.zeros(8, np.float32))
    write(tmp_path / "sound.gguf", {"general.architecture": "llama"}, [tensor])
    data = bytearray((tmp_path / "sound.gguf").read_bytes())
    if message == "version 4":
        data[4] = 4
    else:
        data[data.index(b"weight") + len(b"weight") + 4 + 8] = 139  # The type follows the one dimension.
    hub.files = {NAME: bytes(data)}
    for _ in range(2):
        assert main(["pull", REPO]) == 1
        assert message in capsys.readouterr().err
    assert hub.bytes_sent[NAME] == len(data)
    assert gguf_io.remove(f"{REPO}:Q4_0") == len(data)

"""Tests fetching through the real `huggingface_hub` client, from a mock of the hub on loopback."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub.constants
import pytest

import gguf_io
from gguf_io import FileError, convert, fetch, read, resolve
from syclama.cli import main
from tests.support.hub import REPO, cached_models, put_in_other_cache

pytestmark = pytest.mark.usefixtures("hub")

QUANTS = [
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q8_0.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q4_0.gguf",
]


def test_each_name_gets_its_own_file_whatever_is_cached(hub, model):
    hub.files = dict.fromkeys(QUANTS, model)
    expected = {
        ":ud-q4_k_m": "m-UD-Q4_K_M.gguf",
        ":Q8_0": "m.q8_0.gguf",
        "": "m-Q4_K_M.gguf",
        ":q4_K_m": "m-Q4_K_M.gguf",
        ":Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    }
    assert {quant: resolve(REPO + quant).name for quant in expected} == expected
    hub.requests.clear()
    assert {quant: fetch(REPO + quant).name for quant in expected} == expected
    assert hub.requests == []


@pytest.mark.parametrize("quant", ["Q4_0", "F16", "Q4_K", "K_M", "Q4_XS", "gguf"])
def test_an_absent_quantization_lists_those_that_are_there(hub, model, checkpoint, quant):
    hub.files = dict.fromkeys(QUANTS, model) | checkpoint
    fetch(REPO)
    offered = "BF16, IQ4_XS, Q4_0_4_4, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, q8_0"
    with pytest.raises(FileError, match=f"no {quant} model; it has: {offered}$"):
        fetch(f"{REPO}:{quant}")


def test_a_quantization_that_was_published_later_is_found(hub, model):
    hub.files = {"m-Q4_K_M.gguf": model}
    fetch(REPO)
    hub.files["m-Q6_K.gguf"] = model
    assert fetch(f"{REPO}:Q6_K").name == "m-Q6_K.gguf"


def test_a_cache_with_no_listing_is_used(hub, model):
    path = Path("cache/syclama/models", REPO, "m-Q6_K.gguf").absolute()
    path.parent.mkdir(parents=True)
    path.write_bytes(model)
    assert fetch(REPO) == fetch(f"{REPO}:q6_k") == path
    assert hub.requests == []


def test_a_checkpoint_converts_to_the_named_type(hub, checkpoint):
    hub.files = checkpoint
    for quant, outtype in [(":BF16", "bf16"), (":f16", "f16"), ("", "q8_0"), (":Q8_0", "q8_0")]:
        assert read(fetch(REPO + quant)).tensors["token_embd.weight"].type == outtype
    hub.requests.clear()
    assert fetch(f"{REPO}:F16").name == "model-f16.gguf"
    assert hub.requests == []
    with pytest.raises(FileError, match=r"no Q4_K_M model; its safetensors convert to: .*Q8_0"):
        fetch(f"{REPO}:Q4_K_M")


@pytest.mark.parametrize("name", [REPO, f"{REPO}:q8_0"])
def test_a_split_model_is_cached_only_when_it_is_whole(hub, model, parts, name):
    def interrupt(what, done, total):
        if "00003-of" in what:
            raise KeyboardInterrupt

    hub.files = parts | {"m-Q2_K.gguf": model}
    with pytest.raises(KeyboardInterrupt):
        fetch(name, interrupt)
    assert len(cached_models()) == 2
    assert list(read(fetch(name)).tensors) == ["t0", "t1", "t2"]
    hub.requests.clear()
    assert fetch(name).name == "m-Q8_0-00001-of-00003.gguf"
    assert hub.requests == []


def test_a_split_model_with_a_bad_or_absent_part(hub, model, parts):
    second = list(parts)[1]
    hub.files = parts | {second: model}
    with pytest.raises(FileError, match="not part 2"):
        fetch(REPO)
    assert cached_models() == []
    del hub.files[second]
    with pytest.raises(FileError, match=f"lacks {second}"):
        fetch(f"{REPO}:Q8_0")


def test_converts_once_and_then_needs_no_network_or_slow_import(hub, checkpoint):
    hub.files = checkpoint
    path = fetch(REPO)
    assert read(path).tensors["token_embd.weight"].type == "q8_0"
    hub.requests.clear()
    script = f"""
import sys, gguf_io
print(gguf_io.read(gguf_io.resolve("{REPO}")).path)
print(*{{"gguf", "huggingface_hub", "safetensors", "rich", "tokenizers"}} & set(sys.modules))
"""
    root = Path(gguf_io.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True)
    assert result.stdout == f"{path}\n\n"
    assert hub.requests == []


def test_converts_a_repository_by_name(hub, checkpoint):
    hub.files = checkpoint
    convert(REPO, "model.gguf", "bf16")
    assert read("model.gguf").tensors["token_embd.weight"].type == "bf16"


def test_refuses_a_model_before_downloading_its_weights(hub, checkpoint):
    hub.files = checkpoint | {"config.json": b'{"architectures": ["T5Model"]}'}
    with pytest.raises(FileError, match="T5Model"):
        fetch(REPO)
    assert not any(request.endswith(".safetensors") for request in hub.requests)


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_concurrent_fetches(hub, checkpoint, model, kind):
    hub.files = {"m.gguf": model} if kind == "gguf" else checkpoint
    with ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: read(fetch(REPO)), range(3)))
    assert {file.path for file in files} == {path.absolute() for path in cached_models()}
    assert len(cached_models()) == 1


@pytest.mark.parametrize("step", ["Downloading m.gguf", "Converting to q8_0"])
def test_an_interrupted_fetch_leaves_no_model_and_can_be_repeated(hub, checkpoint, model, step):
    def interrupt(what, done, total):
        if what == step and done:
            raise KeyboardInterrupt

    hub.files = {"m.gguf": model} if "gguf" in step else checkpoint
    with pytest.raises(KeyboardInterrupt):
        fetch(REPO, interrupt)
    assert cached_models() == []
    assert "output.weight" in read(fetch(REPO)).tensors


def test_a_damaged_download_is_not_kept(hub, model):
    hub.files = {"m.gguf": model[:-100]}
    with pytest.raises(FileError, match="truncated"):
        fetch(REPO)
    assert cached_models() == []


def test_paths_never_reach_the_hub(hub):
    Path("models").mkdir()
    Path("models/here").touch()
    assert resolve("models/here") == Path("models/here")
    for name in [
        "models/foo.gguf",
        "absent/foo.GGUF",
        "models/foo",
        "foo",
        "./a/b",
        "a/b/c",
        "models/foo:Q4_0",
        "a/b:c.gguf",
        Path(REPO),
    ]:
        with pytest.raises(FileError, match="no such file"):
            resolve(name)
    with pytest.raises(FileError, match="is a folder"):
        resolve("models")
    for name in ["", "model", "../model", "owner/..", "owner/model name", f"{REPO}:", f"{REPO}:../x", ":Q4_0"]:
        with pytest.raises(FileError, match="OWNER/MODEL"):
            fetch(name)
    assert hub.requests == []


def test_failures_are_one_line(hub, model, monkeypatch, capfd):
    def assert_fails(repo, message):
        with pytest.raises(FileError, match=f"^{repo}: .*{message}"):
            fetch(repo)

    assert_fails("owner/absent", "no such repository")
    hub.files = {"README.md": b"hello"}
    assert_fails(REPO, "neither")
    hub.files = {"m.gguf": model}
    hub.gated = True
    assert_fails(REPO, "gated")
    hub.shutdown()
    hub.server_close()
    assert_fails(REPO, "cannot download")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_fails(REPO, "HF_HUB_OFFLINE")
    assert capfd.readouterr() == ("", "")


def test_an_unusable_cache_is_named(hub, model):
    hub.files = {"m.gguf": model}
    Path("cache").touch()
    with pytest.raises(FileError, match="cannot use the cache"):
        fetch(REPO)


def test_what_a_killed_download_left_is_removed_at_the_next_try(hub, model, checkpoint, tmp_path):
    folders = "cache/syclama/models/owner/model/.cache/huggingface/download", "huggingface/models--owner--model/blobs"
    for files, folder in zip(({"m-Q4_0.gguf": model}, checkpoint), folders, strict=True):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "abc.0123abcd.incomplete").write_bytes(b"half")
        hub.files = files
        with (tmp_path / folder / "under-way.incomplete").open("wb"):
            resolve(REPO)
        assert [path.name for path in (tmp_path / folder).glob("*.incomplete")] == ["under-way.incomplete"]


@pytest.mark.parametrize("layout", ["hub", "llama.cpp", "flat"])
def test_a_file_in_another_cache_is_used_where_it_lies_and_never_removed(hub, model, layout, monkeypatch):
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-Q4_0.gguf"], model)
    theirs = put_in_other_cache(layout, "m-Q4_0.gguf", model)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert fetch(REPO) == fetch(f"{REPO}:q4_0") == theirs
    assert fetch(f"{REPO}:Q4_0") == theirs and not any(request.endswith(".gguf") for request in hub.requests)
    ours = fetch(REPO)
    assert ours.name == "m-Q8_0.gguf" and fetch(f"{REPO}:Q4_0") == theirs
    assert {each.parts[0]: each.nbytes for each in gguf_io.stored_models()} == {ours: len(model), theirs: len(model)}
    with pytest.raises(FileError, match="deletes only its own"):
        gguf_io.remove(f"{REPO}:Q4_0")
    assert gguf_io.remove(REPO) == len(model) and theirs.exists() and not ours.parent.exists()


def test_a_repository_that_the_hubs_scan_rejects_is_reported_and_still_loads(hub, model, caplog):
    path = put_in_other_cache("hub", "m-Q4_K_M.gguf", model)
    put_in_other_cache("flat", "mmproj-F16.gguf", model)
    assert [each.parts for each in gguf_io.stored_models()] == [[path]]
    assert caplog.text == ""
    refs = path.parents[2] / "refs"
    refs.mkdir()
    (refs / "main").write_text("d" * 40)  # This commit has no snapshot.
    assert gguf_io.stored_models() == []
    assert "models--owner--model" in caplog.text
    assert fetch(REPO) == path
    assert hub.requests == []


def test_rm_deletes_the_model_that_its_name_would_fetch(hub, model):
    hub.files = dict.fromkeys(["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], model)
    kept = fetch(f"{REPO}:UD-Q4_K_M")
    fetch(f"{REPO}:Q4_K_XL")
    with pytest.raises(FileError, match="is not among"):
        gguf_io.remove(f"{REPO}:Q4_K_M")
    gguf_io.remove(f"{REPO}:Q4_K_XL")
    assert [path.absolute() for path in cached_models()] == [kept]


def test_pull_list_and_rm(hub, model, parts, capsys):
    def command(*words, status=0):
        assert main(words) == status
        return capsys.readouterr().out

    hub.files = {"m-Q4_0.gguf": model, "m-Q4_0-v2.gguf": model} | parts
    assert command("list") == ""
    paths = command("pull", f"{REPO}:m-Q4_0", f"{REPO}:Q8_0").splitlines()
    assert Path(paths[0]).read_bytes() == model and Path(paths[0]).name == "m-Q4_0.gguf"
    assert [line.split()[0] for line in command("list").splitlines()] == [f"{REPO}:Q4_0", f"{REPO}:Q8_0"]
    for name in ("../..", "owner/other", f"{REPO}:Q2_K", "owner/*", paths[0]):
        command("rm", name, status=1)
    command("rm", f"{REPO}:q8_0")
    assert [path.absolute() for path in cached_models()] == [Path(paths[0])]

"""Tests which of a repository's files a name selects, from the hub and from the caches."""

from pathlib import Path

import huggingface_hub.constants
import pytest

import gguf_io
from gguf_io import FileError, fetch, resolve
from sycl_backend import Error
from syclama import files
from syclama.cli import main
from tests.support.hub import REPO, cached_models, put_in_other_cache

pytestmark = pytest.mark.usefixtures("hub")

FOLDER = Path("cache/syclama/models", REPO)


def in_repository(path):
    return path.relative_to(FOLDER.absolute()).as_posix()


def with_hff(file, repository=REPO):
    """Open a file as `-hf REPOSITORY -hff FILE` does, and return its path within the repository."""
    return in_repository(files.open_model_file(files.repository_name(repository, file), True).path)


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ("m.q4_k_m.gguf", ["m-Q4_0.gguf", "m-Q8_0.gguf"]),
        ("m_q4_k_m.gguf", ["m_f16.gguf", "m_q8_0.gguf"]),
        ("m-Q4_K_M.gguf", ["m-Q4_K_M-abliterated.gguf", "a-UD-Q4_K_M.gguf"]),
        ("Q4_K_M/model.gguf", ["F16/model.gguf", "Q8_0/model.gguf"]),
        ("m-Q4_K_S.gguf", ["m-IQ1_S.gguf"]),
        ("m-Q4_K_S.gguf", ["m-Q8_0.gguf", "m-Q5_K_M.gguf"]),
        ("m-UD-Q4_K_XL.gguf", ["m-BF16.gguf", "m-UD-Q2_K_XL.gguf"]),
        ("m-Q5_K_M.gguf", ["m-IQ2_XXS.gguf", "m-Q8_0.gguf", "m-F16.gguf"]),
        ("m-Q6_K.gguf", ["imatrix.gguf", "m-IQ2_S.gguf"]),
        ("m-Q8_0.gguf", ["m-Q4_0.gguf", "mmproj-Q4_K_M.gguf"]),
        ("sub/m-Q4_0.gguf", ["m-Q4_0_4_4.gguf", "m-Q8_0-00001-of-00002.gguf"]),
        ("m-fp16.gguf", ["m-BF16.gguf", "m-IQ4_KS.gguf", "m-IQ1_M.gguf"]),
        ("m-IQ1_S.gguf", ["m-Q1_0.gguf"]),
        ("m-Q2_0.gguf", ["m-TQ2_0.gguf", "m-F16.gguf", "m-Q1_0.gguf"]),
        ("m-Q8_0.gguf", ["m-F8_E4M3.gguf", "m-FP8.gguf"]),
        ("m-F8_E4M3.gguf", ["m-BF16.gguf", "m-Q2_K.gguf"]),
        ("m-fp8.gguf", ["m-BF16.gguf", "m-Q2_0.gguf"]),
        ("m-imatrix-IQ4_XS.gguf", ["m-Q8_0.gguf", "m-BF16.imatrix.gguf"]),
        ("m-MTP-Q8_0.gguf", ["mtp-m-Q4_K_M.gguf", "MTP/m-Q4_K_M.gguf"]),
        ("Eagle-7B-Q8_0.gguf", ["Eagle-7B-Q4_K_M-draft.gguf"]),
        ("mtp-m-Q8_0.gguf", ["mtp-m-F16.gguf"]),
    ],
)
def test_the_default_is_the_model_nearest_to_q4_k_m(hub, model, capfd, expected, others):
    hub.files = dict.fromkeys([*others, expected], model)
    reports = []
    path = resolve(REPO, lambda *report: reports.append(report))
    assert in_repository(path) == expected
    assert path.read_bytes() == model
    assert reports[-1] == (f"Downloading {expected}", len(model), len(model))
    assert capfd.readouterr() == ("", "")


def test_a_split_model_is_as_near_as_a_single_file(hub, model, parts):
    hub.files = {name.replace("Q8_0", "Q4_K_M"): data for name, data in parts.items()} | {"m-F16.gguf": model}
    assert files.open_model_file(REPO).path.name == "m-Q4_K_M-00001-of-00003.gguf"


@pytest.mark.parametrize(
    "auxiliary_file",
    [
        "MTP/m-Q8_0-MTP.gguf",
        "MTP/Q8_0.gguf",
        "m-MTP-Q8_0.gguf",
        "m-Q8_0-mtp.gguf",
        "m-EAGLE3-Q8_0.gguf",
        "m-DFlash-Q8_0.gguf",
        "dflash/m-Q8_0.gguf",
        "m-0.5B-draft-Q8_0.gguf",
        "m-assistant-Q8_0.gguf",
        "m-LoRA-Q8_0.gguf",
        "adapters/m-Q8_0.gguf",
        "m-Q8_0.imatrix.gguf",
        "m-vision_encoder-Q8_0.gguf",
        "m.mmproj-Q8_0.gguf",
    ],
)
def test_an_auxiliary_file_is_fetched_only_by_its_own_name(hub, model, auxiliary_file):
    hub.files = dict.fromkeys(["m-Q2_K.gguf", auxiliary_file], model)
    assert fetch(REPO).name == "m-Q2_K.gguf"
    with pytest.raises(FileError, match=r"no Q8_0 model; it has: Q2_K$"):
        fetch(f"{REPO}:Q8_0")
    hub.files["m-Q8_0.gguf"] = model
    assert in_repository(fetch(f"{REPO}:Q8_0")) == "m-Q8_0.gguf"
    assert in_repository(fetch(REPO)) == "m-Q8_0.gguf"
    assert with_hff(auxiliary_file) == auxiliary_file


def test_a_checkpoint_is_converted_when_its_only_gguf_is_an_auxiliary_file(hub, checkpoint, model):
    hub.files = checkpoint | {"m-Q8_0-MTP.gguf": model}
    assert fetch(REPO).name == "model-q8_0.gguf"


@pytest.mark.parametrize("layout", ["hub", "llama.cpp", "flat"])
def test_a_drafter_in_another_cache_does_not_stand_in_for_the_model(model, monkeypatch, layout):
    drafter = put_in_other_cache(layout, "m-Q4_K_M-MTP.gguf", model)
    go_offline(monkeypatch)
    for name in (REPO, f"{REPO}:Q4_K_M"):
        with pytest.raises(FileError, match="HF_HUB_OFFLINE"):
            fetch(name)
    assert fetch(f"{REPO}:m-Q4_K_M-MTP") == drafter


def test_the_command_line_passes_on_the_folder_of_hff(hub, model):
    hub.files = {"Q4_K_M/model.gguf": b"This is no model.", "Q8_0/model.gguf": model}
    assert main(["plan", "-hf", REPO, "-hff", "Q8_0/model.gguf"]) == 0
    assert main(["plan", "-hf", REPO, "-hff", "Q4_K_M/model.gguf"]) == 1


def test_hff_gets_the_file_that_it_names(hub, model, parts, monkeypatch):
    names = ["Q4_K_M/model.gguf", "Q8_0/model.gguf", "model.gguf", "m-Q8_0.gguf", "old/My Model (v1+é).gguf"]
    hub.files = dict.fromkeys(names, model) | parts
    expected = {name: name for name in names}
    expected |= dict.fromkeys([*parts, "Q8_0/m-Q8_0.gguf"], next(iter(parts)))
    expected |= {"./q8_0/MODEL.gguf": "Q8_0/model.gguf", "My Model (v1+é).gguf": names[-1]}
    assert {file: with_hff(file, f"{REPO}:F16") for file in expected} == expected
    go_offline(monkeypatch)
    assert {file: with_hff(file) for file in expected} == expected


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("F16/model.gguf", "has no file F16/model.gguf; it has: Q4_K_M/model.gguf, Q8_0/model.gguf"),
        ("model.gguf", "name one of: Q4_K_M/model.gguf, Q8_0/model.gguf"),
        ("../model.gguf", "is not the name"),
    ],
)
def test_hff_never_gets_another_file(hub, model, file, message):
    hub.files = dict.fromkeys(["Q4_K_M/model.gguf", "Q8_0/model.gguf"], model)
    with pytest.raises(Error, match=message):
        with_hff(file)
    assert cached_models() == []


@pytest.mark.parametrize("name", ["Q8_0/model.gguf", "m_q8_0.gguf", "m_q8_0_v2.gguf", "gguf/m-Q8_0/model.gguf"])
def test_a_quantization_is_found_in_a_folder_or_between_underscores(hub, model, name):
    hub.files = dict.fromkeys(["Q4_K_M/model.gguf", "m_iq8_0.gguf", name], model)
    assert in_repository(fetch(f"{REPO}:Q8_0")) == name


def test_latest_is_the_default(hub, model):
    hub.files = dict.fromkeys(["m-Q4_K_M.gguf", "m-Q8_0.gguf"], model)
    other = fetch(f"{REPO}:Q8_0")
    assert resolve(f"{REPO}:latest").name == "m-Q4_K_M.gguf"
    gguf_io.remove(f"{REPO}:latest")
    assert [path.absolute() for path in cached_models()] == [other]


def test_each_listed_name_loads_and_removes_its_own_file(hub, model, parts):
    names = ["a/model.gguf", "b/model.gguf", "m-Q8_0.gguf", "m-Q8_0-v2.gguf", "MTP/m-Q8_0.gguf", "mmproj-F16.gguf"]
    hub.files = dict.fromkeys(names, model) | parts
    for name in hub.files:
        with_hff(name)
    stored = gguf_io.stored_models()
    assert len(stored) == len(names) + 1
    for each in stored:
        assert resolve(each.name) == each.parts[0]
        assert gguf_io.remove(each.name) == len(b"".join(hub.files[in_repository(part)] for part in each.parts))
    assert not FOLDER.exists()


def test_a_listing_cannot_name_a_file_outside_the_folder(hub, model):
    hub.files = dict.fromkeys(["../m-Q4_K_M.gguf", "m-Q8_0.gguf"], model)
    assert in_repository(fetch(REPO)) == "m-Q8_0.gguf"


def fetched_by_an_earlier_release(listing, names, data):
    """Lay a folder out as release 43f5f4a did: the listing, the files, and the hub client's notes on them."""
    for name in names:
        for path in (FOLDER / name, FOLDER / ".cache/huggingface/download" / f"{name}.metadata"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data if path.suffix == ".gguf" else b"commit\netag\n0\n")
    (FOLDER / ".listing").write_text("\n".join(sorted(listing)))


def test_an_earlier_releases_folder_is_used_listed_and_removed_with_no_request(hub, model):
    names = ["m-Q4_K_M.gguf", "sub/m-Q8_0.gguf"]
    fetched_by_an_earlier_release([*names, "README.md", "m-F16.gguf"], names, model)
    assert [in_repository(fetch(name)) for name in (REPO, f"{REPO}:q8_0")] == names
    assert with_hff("m-Q8_0.gguf") == names[1]
    assert [each.name for each in gguf_io.stored_models()] == [f"{REPO}:Q4_K_M", f"{REPO}:Q8_0"]
    assert gguf_io.remove(f"{REPO}:Q8_0") == gguf_io.remove(REPO) == len(model)
    assert not FOLDER.exists()
    assert hub.requests == []


def test_an_earlier_releases_default_serves_offline_until_the_nearer_one_is_fetched(hub, model, monkeypatch, caplog):
    hub.files = dict.fromkeys(["m-IQ1_S.gguf", "m-Q4_K_S.gguf"], model)
    fetched_by_an_earlier_release(hub.files, ["m-IQ1_S.gguf"], model)
    with monkeypatch.context() as offline:
        go_offline(offline)
        assert fetch(REPO).name == "m-IQ1_S.gguf"
        assert "using" in caplog.text
        with pytest.raises(FileError, match="HF_HUB_OFFLINE"):
            fetch(f"{REPO}:Q4_K_S")
    assert fetch(REPO).name == "m-Q4_K_S.gguf"


def test_a_drafter_that_an_earlier_release_fetched_is_not_the_model(model, monkeypatch):
    fetched_by_an_earlier_release(["m-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf"], ["MTP/m-Q8_0-MTP.gguf"], model)
    go_offline(monkeypatch)
    with pytest.raises(FileError, match="HF_HUB_OFFLINE"):
        fetch(REPO)
    [drafter] = gguf_io.stored_models()
    assert drafter.name == f"{REPO}:m-Q8_0-MTP"
    assert gguf_io.remove(drafter.name) == len(model)

"""Tests converting, choosing, fetching and deleting projectors, with a mock of the hub on loopback."""

import json
import shutil

import gguf
import huggingface_hub.constants
import pytest
from safetensors.numpy import load, save

import gguf_io
import syclama
from gguf_io.selection import select_projector
from syclama.cli import main
from syclama.vision import KINDS
from tests.support.hub import REPO, cached_models, put_in_other_cache
from tests.support.models import edited_copy

pytestmark = pytest.mark.usefixtures("hub")

MODEL = "m-Q4_K_M.gguf"
PROJECTOR = "mmproj-F16.gguf"


@pytest.fixture
def seeing(vision_model):
    return vision_model("idefics3")


@pytest.fixture
def published(hub, seeing):
    """The hub has two quantizations and two projectors."""
    hub.files = dict.fromkeys([MODEL, "m-Q8_0.gguf"], seeing.model.read_bytes())
    hub.files |= dict.fromkeys(["mmproj-BF16.gguf", PROJECTOR], seeing.projector.read_bytes())


@pytest.fixture
def safetensors(hub, seeing):
    hub.files = {path.name: path.read_bytes() for path in seeing.folder.iterdir()}


def projector_of(name=REPO):
    return gguf_io.fetch_projector(name, gguf_io.fetch(name), KINDS)


def on_disk():
    return sorted(path.name for path in cached_models())


def sees(**options):
    with syclama.LLM(REPO, n_ctx=256, **options) as llm:
        return llm._engine.memory_plan.image_encoder is not None


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("model", "wanted", "others"),
    [
        ("m-Q4_K_M.gguf", "mmproj-F16.gguf", ["mmproj-BF16.gguf", "mmproj-F32.gguf"]),
        ("m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf", ["mmproj-m-f16.gguf"]),
        ("m-f16.gguf", "mmproj-m-f16.gguf", ["mmproj-m-Q8_0.gguf", "mmproj-m-bf16.gguf"]),
        ("m-BF16.gguf", "mmproj-BF16.gguf", ["mmproj-F16.gguf"]),
        ("m-8B-Q4_0.gguf", "m-8B.MMPROJ-f32.gguf", ["m-2B.MMPROJ-Q8_0.gguf"]),
        ("b/Q8_0/m.gguf", "b/mmproj-F32.gguf", ["a/mmproj-F16.gguf", "mmproj-F16.gguf"]),
        ("m-Q8_0.gguf", "vision/mmproj.gguf", []),
        ("m-Q8_0.gguf", None, ["mtp-m-Q8_0.gguf", "mmproj-00001-of-00002.gguf", "mmproj.txt"]),
    ],
)
def test_the_projector_suits_the_model(model, wanted, others):
    assert select_projector([model, *others, wanted or model], model) == wanted


def test_convert_writes_a_projector_in_llama_cpps_names(seeing, tmp_path, capsys):
    assert main(["convert", str(seeing.folder), "-o", "m.gguf", "--outtype", "q4_0"]) == 0
    assert "wrote mmproj-m.gguf" in capsys.readouterr().err
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("mmproj-m.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    expected = {names.get_name(name, [".weight", ".bias"]) for name in seeing.reference.state_dict()}
    assert set(types) == expected - {None}
    assert (types["mm.model.fc.weight"], types["v.position_embd.weight"]) == ("Q8_0", "F32")
    assert main(["convert", str(seeing.folder), "-o", "text.gguf", "--no-mmproj"]) == 0
    assert not (tmp_path / "mmproj-text.gguf").exists()


def test_a_checkpoint_whose_encoder_does_not_convert_still_gives_its_model(seeing, tmp_path, caplog):
    folder = shutil.copytree(seeing.folder, tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "relu"
    (folder / "config.json").write_text(json.dumps(config))
    assert gguf_io.convert(folder, tmp_path / "m.gguf", "f16") == [tmp_path / "m.gguf"]
    assert "hidden_act is relu" in caplog.text and "text only" in caplog.text


def test_pull_list_and_rm_take_the_projector_along(hub, published, capsys):
    assert main(["pull", REPO, "--no-mmproj"]) == 0 and on_disk() == [MODEL]
    capsys.readouterr()
    assert main(["pull", REPO, f"{REPO}:Q8_0"]) == 0
    assert "mmproj" not in capsys.readouterr().out
    assert f"{REPO}:mmproj-F16" in [model.name for model in gguf_io.stored_models()]
    hub.requests.clear()
    assert projector_of().name == PROJECTOR and hub.requests == []
    gguf_io.remove(f"{REPO}:Q8_0")
    assert on_disk() == [MODEL, PROJECTOR]
    gguf_io.remove(f"{REPO}:Q4_K_M")
    assert on_disk() == []


def test_a_model_that_was_fetched_alone_runs_offline_and_gains_its_projector_online(published, monkeypatch, caplog):
    assert not sees(no_mmproj=True) and on_disk() == [MODEL]
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert not sees()
    assert len(caplog.records) == 1 and "text only" in caplog.text
    assert sees()
    go_offline(monkeypatch)
    assert sees() and len(caplog.records) == 1


def test_run_and_plan_download_no_projector(published, capsys):
    assert main(["plan", "-hf", REPO, "--json"]) == 0 and on_disk() == []
    from_header = json.loads(capsys.readouterr().out)
    assert main(["run", "-hf", REPO, "-p", "a", "-n", "1", "-c", "256"]) == 0 and on_disk() == [MODEL]
    assert from_header["image_encoder_bytes"] == plan_of_cached(capsys)["image_encoder_bytes"] > 0


def plan_of_cached(capsys):
    projector_of()
    capsys.readouterr()
    main(["plan", "-hf", REPO, "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_projector_of_another_kind_gets_one_notice_and_no_download(hub, published, seeing, tmp_path, caplog):
    pixtral = edited_copy(seeing.projector, tmp_path / "p.gguf", {"clip.projector_type": "pixtral"})
    hub.files[PROJECTOR] = pixtral.read_bytes()
    assert not sees() and on_disk() == [MODEL]
    assert len(caplog.records) == 1 and "'pixtral' is not supported" in caplog.text
    hub.requests.clear()
    assert main(["pull", REPO]) == 0 and hub.requests == []
    assert gguf_io.fetch_projector(REPO, gguf_io.fetch(REPO), [*KINDS, "pixtral"]).name == PROJECTOR


def test_a_projector_that_was_renamed_is_found(hub, published):
    gguf_io.fetch(REPO)
    hub.files["mmproj-m-f16.gguf"] = hub.files.pop(PROJECTOR)
    assert projector_of().name == "mmproj-m-f16.gguf"
    hub.requests.clear()
    assert projector_of().name == "mmproj-m-f16.gguf" and hub.requests == []


@pytest.mark.parametrize("layout", ["hub", "llama.cpp"])
def test_another_programs_cache_serves_without_the_hub(hub, published, layout):
    put_in_other_cache(layout, MODEL, hub.files[MODEL])
    assert projector_of() is None
    theirs = put_in_other_cache(layout, "mmproj-BF16.gguf", hub.files[PROJECTOR])
    assert projector_of() == theirs and hub.requests == []


def test_pull_finds_the_projector_of_a_model_in_another_cache(hub, published):
    put_in_other_cache("hub", MODEL, hub.files[MODEL])
    assert main(["pull", REPO]) == 0 and on_disk() == [PROJECTOR]


def test_safetensors_give_a_projector_from_only_the_shards_that_hold_it(hub, safetensors):
    tensors = load(hub.files.pop("model.safetensors"))
    shards = {name: f"model-0000{1 if 'text_model' in name else 2}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        hub.files[shard] = save({name: values for name, values in tensors.items() if shards[name] == shard})
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    gguf_io.fetch(REPO)
    shutil.rmtree("huggingface")
    hub.bytes_sent.clear()
    assert projector_of().name == "mmproj-model-q8_0.gguf"
    assert [name for name in hub.bytes_sent if name.endswith("safetensors")] == ["model-00002-of-00002.safetensors"]
    assert projector_of(f"{REPO}:F16").name == "mmproj-model-f16.gguf"
    gguf_io.remove(f"{REPO}:F16")
    assert on_disk() == ["mmproj-model-q8_0.gguf", "model-q8_0.gguf"]


def test_safetensors_with_no_image_encoder_are_asked_for_one_only_once(hub, checkpoint):
    hub.files = checkpoint | {"preprocessor_config.json": b"{}"}
    assert projector_of() is None
    hub.requests.clear()
    assert projector_of() is None and hub.requests == []

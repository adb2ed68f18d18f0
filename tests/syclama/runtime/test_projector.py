"""Tests the options of a projector, and that plans and fitting count its encoder."""

import json

import numpy as np
import pytest

import syclama
from sycl_backend import default_backend, open_device
from sycl_backend.discovery import with_kernels
from sycl_backend.errors import OutOfMemory
from syclama.cli import main
from tests.support.models import edited_copy
from tests.support.vision import random_image


@pytest.fixture
def seeing(vision_model):
    return vision_model("idefics3")


def planned(capsys, *words):
    main(["plan", "--json", *map(str, words)])
    return json.loads(capsys.readouterr().out)


def test_a_file_in_the_wrong_place_gets_one_line(seeing, family, tmp_path, capsys):
    fc = np.zeros((64, 512), np.float32)
    narrow = edited_copy(seeing.projector, tmp_path / "p.gguf", tensors={"mm.model.fc.weight": ("f32", fc.shape, fc)})
    for model, projector, words in (
        (seeing.projector, seeing.projector, "give it with --mmproj"),
        (seeing.model, seeing.model, "not a projector"),
        (seeing.model, tmp_path / "absent.gguf", "no such file"),
        (seeing.model, narrow, "have 64 values"),
        (family("qwen2")[0], seeing.projector, "is for llama"),
        (family("llama3")[0], seeing.projector, "needs the token <image>"),
    ):
        capsys.readouterr()
        assert main(["chat", "-m", str(model), "--mmproj", str(projector)]) == 1
        error = capsys.readouterr().err
        assert error.count("\n") == 1 and words in error


def test_the_plan_counts_every_byte_of_the_encoder(seeing):
    used = []
    for options in ({"no_mmproj": True}, {}):
        with syclama.LLM(seeing.model, mmproj=seeing.projector, n_ctx=256, **options) as llm:
            plan = llm._engine.memory_plan
            used.append((plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes, llm.model.device.allocated_bytes))
    (planned_without, allocated_without), (planned_with, allocated_with) = used
    assert planned_with - planned_without == allocated_with - allocated_without > seeing.projector.stat().st_size / 2


def test_a_card_has_the_encoder_unless_it_is_left_to_the_cpu(seeing, capsys):
    words = ["-m", seeing.model, "--for", "b580"]
    without = planned(capsys, *words)
    on_card = planned(capsys, *words, "--mmproj", seeing.projector)
    on_cpu = planned(capsys, *words, "--mmproj", seeing.projector, "--no-mmproj-offload")
    assert on_card["total_bytes"] - without["total_bytes"] == on_card["image_encoder_bytes"] > 0
    assert on_cpu["total_bytes"] == without["total_bytes"]


@pytest.mark.filterwarnings("ignore:the context of")
def test_on_a_card_that_is_just_too_small_the_encoder_counts(seeing, monkeypatch, caplog):
    # Loading borrows 8 MiB, which a context of this size has to spare.
    options = {"n_ctx": 16384, "n_ubatch": 64, "fit_target": 0, "load_mode": "none"}
    with syclama.LLM(seeing.model, mmproj=seeing.projector, **options) as llm:
        plan = llm._engine.memory_plan
    cpu = open_device()
    facts = cpu.facts.with_hardware(
        discrete=True, memory_bytes=plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes - 1
    )

    def plan_on_card(**more):
        card = default_backend().create_device(cpu.handle, facts)
        with syclama.LLM(seeing.model, device=card, **options, **more) as llm:
            return llm._engine.memory_plan

    fitted = plan_on_card(mmproj=seeing.projector)
    assert fitted.host and fitted.image_encoder and "--no-mmproj-offload" in caplog.text
    with pytest.raises(OutOfMemory, match="would free the image encoder's"):
        plan_on_card(mmproj=seeing.projector, fit=False)
    # A projector that only came with the repository gives way.
    monkeypatch.setattr("syclama.model.repository_of", lambda *_: "owner/model")
    monkeypatch.setattr("gguf_io.fetch_projector", lambda *_: seeing.projector)
    assert plan_on_card(fit=False).image_encoder is None and "text only" in caplog.text


def test_the_cpu_encodes_beside_a_card(seeing):
    cpu = open_device()
    card = default_backend().create_device(cpu.handle, with_kernels(cpu.facts, "gpu-16"))
    embeddings = []
    for device in (cpu, card):
        with syclama.LLM(seeing.model, device=device, mmproj=seeing.projector, mmproj_offload=False, n_ctx=256) as llm:
            runner = llm._engine.executor.image_encoder
            embeddings += runner.encode([runner.plan.encoder.tile(random_image(64, 64))])
    assert runner.device is not card and np.array_equal(*embeddings)


def test_engines_that_share_a_model_share_its_encoder(seeing):
    model = syclama.load(seeing.model)
    first, second = (syclama.LLM(model, mmproj=seeing.projector, n_ctx=256)._engine.memory_plan for _ in range(2))
    assert first.image_encoder is second.image_encoder is not None

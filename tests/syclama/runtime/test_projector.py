"""Tests the options of a projector, and that plans and fitting count its encoder."""

import json

import numpy as np
import pytest

import syclama
from syclama.cli import main
from tests.support.models import edited_copy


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


def test_engines_that_share_a_model_share_its_encoder(seeing):
    model = syclama.load(seeing.model)
    first, second = (syclama.LLM(model, mmproj=seeing.projector, n_ctx=256)._engine.memory_plan for _ in range(2))
    assert first.image_encoder is second.image_encoder is not None

"""These test -ngl and --cpu-moe. Two SYCL contexts on the CPU device stand in for a card and the CPU."""

import json

import numpy as np
import pytest

import gguf_io
from syclama.context import Context
from syclama.devices import Devices
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings
from tests.support.families import make_family
from tests.support.models import random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(100)


def context_for(path, **placement):
    devices = Devices(Placement(("cpu",), **placement))
    network = devices.describe(gguf_io.read(path))
    settings = ContextSettings.parse(n_ctx=128, type_k="f32", type_v="f32", n_ubatch=40)
    memory_plan = plan_memory(devices.device, network, settings)
    return Context(devices.load(memory_plan), frozenset)


@pytest.mark.parametrize(
    ("name", "layers", "moe_layers"),
    [
        ("gemma3", 1, 0),
        ("gpt-oss", None, 99),
        ("qwen35moe", 2, 2),
        ("gemma4moe", 1, 99),
        ("nemotron-latent", 3, 99),
        ("deepseek2", None, 99),
    ],
)
def test_a_model_on_two_devices_gives_transformers_logits(family, tmp_path, name, layers, moe_layers):
    path, reference = family(name)
    context = context_for(path, gpu_layers=layers, cpu_moe_layers=moe_layers)
    expected = transformers_logits(reference, TOKENS)
    host, card = (runner.device for runner in context._executor.runners)
    assert host.queue.sycl_context != card.queue.sycl_context
    assert worst_nmse(context.eval(TOKENS[:90]), expected[89]) <= 1e-5
    context.save(tmp_path / "cache")
    for each in (context, context_for(path)):
        each.restore(tmp_path / "cache")
        logits = np.concatenate([each.eval(piece, all_logits=True) for piece in np.split(TOKENS[90:], [8, 9])])
        assert worst_nmse(logits, expected[90:]) <= 1e-5


def test_per_layer_embeddings_cross_to_a_card_with_other_kernels(tmp_path, monkeypatch):
    reference = make_family("gemma4", num_kv_shared_layers=0, num_hidden_layers=2, layer_types=["full_attention"] * 2)
    reference.save_pretrained(tmp_path)
    gguf_io.convert(tmp_path, tmp_path / "model.gguf", "f32")
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-plain")
    context = context_for(tmp_path / "model.gguf", gpu_layers=1)
    assert [runner.device.hardware.family for runner in context._executor.runners] == ["cpu", "gpu"]
    assert worst_nmse(context.eval(TOKENS[:5], all_logits=True), transformers_logits(reference, TOKENS[:5])) <= 1e-5


def test_each_device_holds_only_its_own(cli, family):
    path = family("qwen3moe")[0]
    tensors = gguf_io.read(path).tensors

    def planned(*flags):
        return json.loads(cli("plan", "-m", path, "--for", "b580", "--json", *flags).out)["parts"]

    (whole,) = planned()
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if "_exps" in name)
    card, host = planned("--cpu-moe")
    assert (card["weights_bytes"], host["kv_bytes"]) == (whole["weights_bytes"] - experts, 0)
    assert host["weights_bytes"] == pytest.approx(experts, abs=1024)
    card, host = planned("-ngl", 1)
    assert card["kv_bytes"] == host["kv_bytes"] == whole["kv_bytes"] / 2
    assert card["weights_bytes"] == pytest.approx(whole["weights_bytes"] / 2, rel=0.01)
    assert "use -ngl 4 or more" in cli("plan", "-m", family("gemma4")[0], "-ngl", 3).err


@pytest.mark.parametrize(
    ("name", "flags", "notice"),
    [
        ("qwen2", "--cpu-moe", "--cpu-moe is ignored: this model has no experts"),
        ("qwen2", "-ncmoe 1", "--n-cpu-moe 1 is ignored: this model has no experts"),
        ("deepseek2", "-ncmoe 1", "--n-cpu-moe 1 is ignored: this model's experts begin in a later layer"),
        ("qwen2", "-ngl 0 -dev gpu", "-ngl 0 is ignored"),
        ("qwen2", "-t 2", "-t is ignored"),
        ("qwen2", "-t 2 -ngl 1", None),
        ("qwen2", "-ngl 99", None),
        ("deepseek2", "-ncmoe 2", None),
    ],
)
def test_a_placement_that_changes_nothing_gets_a_notice(cli, family, name, flags, notice):
    status, _, err = cli("plan", "-m", family(name)[0], "--for", "b580", *flags.split())
    assert status == 0
    if notice:
        assert err.startswith(f"note: {notice}") and err.count("\n") == 1
    else:
        assert err == ""


def test_run_says_that_layers_are_offloaded(cli, family):
    flags = "run", "-m", family("qwen3moe")[0], "-p", "It was", "-n", 8, "--temp", 0, "-ctk", "f32", "-ctv", "f32"
    offloaded = cli(*flags, "-ngl", 1, "-cmoe")
    assert offloaded.out == cli(*flags).out and "), with " in offloaded.err

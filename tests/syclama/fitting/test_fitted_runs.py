"""Every caller fits a model. The CPU device stands in for a card that is a little too small."""

import pytest

import syclama
from sycl_backend import default_backend, open_device
from sycl_backend.errors import OutOfMemory
from tests.support.models import random_tokens, transformers_logits, worst_nmse

pytestmark = pytest.mark.filterwarnings("ignore:the context of")

TOKENS = random_tokens(40)
N_CTX = 8192  # Loading borrows 8 MiB, which a real context has to spare.
OPTIONS = {"n_ctx": N_CTX, "type_k": "f32", "type_v": "f32", "n_ubatch": 40, "fit_target": 0, "load_mode": "none"}


@pytest.fixture
def small_card(family):
    """Return a card that has room for the model's context, but only for some of its experts."""
    path, _ = family("qwen3moe")
    with syclama.LLM(path, **OPTIONS) as llm:
        plan = llm._engine.memory_plan
    experts = sum(tensor.nbytes for name, tensor in plan.network.weights.file.tensors.items() if "_exps" in name)
    memory_bytes = plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes - experts // 3
    cpu = open_device()
    return default_backend().create_device(
        cpu.handle, cpu.facts.with_hardware(discrete=True, memory_bytes=memory_bytes)
    )


def test_a_loaded_model_leaves_room_for_its_context(family, small_card):
    path, reference = family("qwen3moe")
    model = syclama.load(path, small_card, **OPTIONS)
    assert model.network.weights.shard.offload.expert_layers
    logits = model.context(N_CTX, "f32", "f32", n_ubatch=40).eval(TOKENS)
    assert worst_nmse(logits, transformers_logits(reference, TOKENS)[-1]) <= 1e-5


def test_an_llm_fits_unless_it_is_told_not_to(family, small_card, caplog):
    path, reference = family("qwen3moe")
    with pytest.raises(OutOfMemory, match="without --fit off"):
        syclama.LLM(path, device=small_card, fit=False, **OPTIONS)
    with syclama.LLM(path, device=small_card, **OPTIONS) as llm:
        reply = llm.complete(TOKENS, max_tokens=1, temperature=0, ignore_eos=True)
    assert reply.tokens == [transformers_logits(reference, TOKENS)[-1].argmax()]
    assert caplog.text.count("stay in host memory") == 1 and "-ncmoe" in caplog.text

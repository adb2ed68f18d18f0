"""The cache of experts, with two SYCL contexts on the CPU device standing in for a card and the CPU."""

import ctypes

import numpy as np
import pytest

import gguf_io
import syclama
from sycl_backend import default_backend, libraries
from sycl_backend.opencl_commands import OpenClEvent
from syclama.runtime.expert_cache.slots import MAX_COPIES
from syclama.runtime.first_run import expert_cache as first_run
from syclama.runtime.first_run.comparison import Mismatch
from tests.support.drafting import EXACT, counters, with_fixed_drafts
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(70)
# These are decode, batches such as drafts make, the largest that is cached, and the smallest that is not.
BATCHES = [1] * 12 + [3, 8, 32, 1, 1, 33, 1]
EVICTING_MIB = 7  # An expert takes 0.75 MiB, so this holds five beside those that are landing.
AMPLE_MIB = 64


def context_for(path, mib, **keywords):
    model = syclama.load(path, "cpu", cpu_moe=True, **keywords)
    return model.context(128, "f32", "f32", n_ubatch=40, moe_cache_mib=mib)


def cache_of(context):
    return context._executor.memory_plan.expert_cache


def logits_of(context, batches=BATCHES):
    """Each batch waits for the copies before it, so that the hits do not depend on how fast those are."""
    tokens = random_tokens(sum(batches))
    logits = []
    for batch in np.split(tokens, np.cumsum(batches)[:-1]):
        logits.append(context.eval(batch, all_logits=True))
        context._executor.device.copy_queue.wait()
    return tokens, np.concatenate(logits)


def test_a_cache_with_room_for_all_experts_ends_with_hits_only(family):
    path, reference = family("qwen3moe")
    context = context_for(path, AMPLE_MIB)
    cache = cache_of(context)
    allocated = context._executor.device.allocated_bytes
    tokens, logits = logits_of(context)
    assert worst_nmse(logits, transformers_logits(reference, tokens)) <= 1e-5
    assert cache.totals["copied"] == cache.n_slots == 12
    n_misses = cache.totals["misses"]
    context.eval([1, 2])
    assert cache.totals["misses"] == n_misses
    assert context._executor.device.allocated_bytes == allocated


# These have biases on the experts, a shared expert, a router with groups and a bias, and experts with no gate.
@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe", "deepseek2", "nemotron-latent", "gemma4moe"])
@pytest.mark.exhaustive(unless={"name": ["gpt-oss", "deepseek2"]})
def test_an_evicting_cache_gives_transformers_logits(family, name):
    path, reference = family(name)
    context = context_for(path, 2 if name == "nemotron-latent" else EVICTING_MIB)
    cache = cache_of(context)
    tokens, logits = logits_of(context)
    assert worst_nmse(logits, transformers_logits(reference, tokens)) <= 1e-5
    assert cache.totals["copied"] > cache.n_slots
    assert cache.totals["hits"] and cache.totals["misses"]


def test_a_card_with_other_kernels_and_another_layout(family, monkeypatch):
    host_lanes = default_backend().host_facts().hardware.lanes
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-8" if host_lanes == 16 else "gpu-16")
    path, reference = family("qwen3moe")
    context = context_for(path, EVICTING_MIB)
    assert context._executor.device.hardware.lanes != host_lanes
    tokens, logits = logits_of(context, [1] * 12)
    assert worst_nmse(logits, transformers_logits(reference, tokens)) <= 1e-5
    assert cache_of(context).totals["hits"]
    assert cache_of(context).totals["copied"] > cache_of(context).n_slots


def test_layers_of_other_formats_and_adapters_have_slots_of_their_own(family, tmp_path):
    path, _ = family("qwen3moe")
    name = "blk.1.ffn_down_exps.weight"
    down = gguf_io.read(path).tensors[name]
    halves = down.read().view(np.float32).astype(np.float16).view(np.uint8)
    mixed = edited_copy(path, tmp_path / "mixed.gguf", tensors={name: ("f16", down.shape, halves)})
    random = np.random.default_rng(0)
    tensors = []
    for part, shape in (("a", (6, 4, 256)), ("b", (6, 256, 4))):
        values = 0.2 * random.standard_normal(shape, np.float32)
        tensors.append(gguf_io.LazyTensor(f"blk.0.ffn_up_exps.weight.lora_{part}", "f32", shape, values.copy))
    metadata = {"general.architecture": "qwen3moe", "general.type": "adapter", "adapter.type": "lora"}
    gguf_io.write(tmp_path / "lora.gguf", metadata, tensors)

    context = context_for(mixed, 12, lora=tmp_path / "lora.gguf")
    plan = context._executor.memory_plan
    assert len(plan.expert_cache.one_layer_of_each_pool) == 2
    assert 10 << 20 < plan.expert_cache_bytes <= 12 << 20
    tokens, logits = logits_of(context)
    alone = syclama.load(mixed, "cpu", lora=tmp_path / "lora.gguf").context(128, "f32", "f32")
    assert worst_nmse(logits, alone.eval(tokens, all_logits=True)) <= 1e-5
    assert plan.expert_cache.totals["hits"]


def test_drafts_and_several_sequences_give_the_text_of_one_device(family):
    path, _ = family("qwen3moe")
    prompts = [TOKENS[:6] * 3, TOKENS[10:15] * 2, TOKENS[20:24]]
    expected = syclama.LLM(path, **EXACT).complete(prompts, max_tokens=24)
    options = {"cpu_moe": True, "moe_cache_mib": EVICTING_MIB, "model_draft": path, "draft_max": 3, "n_parallel": 3}
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, **options))
    found = llm.complete(prompts, max_tokens=24)
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    assert counters(llm)["drafted_tokens"]
    totals = llm._engine.stats().totals
    assert totals["expert_cache_hits"] and totals["expert_cache_misses"]


def test_tokens_go_on_while_copies_are_held_and_read_no_slot_early(family):
    path, reference = family("qwen3moe")
    context = context_for(path, EVICTING_MIB)
    cache = cache_of(context)
    card = context._executor.device
    expected = transformers_logits(reference, TOKENS)

    def decode(positions):
        for position in positions:
            assert worst_nmse(context.eval([TOKENS[position]]), expected[position]) <= 1e-5

    for position in range(10):  # The slots now hold experts, which would be the wrong ones for an early reader.
        decode([position])
        card.copy_queue.wait()
    n_copied = cache.totals["copied"]
    assert n_copied >= cache.n_slots
    loader = ctypes.CDLL(libraries.library_path("opencl"))
    loader.clCreateUserEvent.restype = ctypes.c_void_p
    commands = card.copy_queue.commands
    gate = loader.clCreateUserEvent(ctypes.c_void_p(commands.context), None)
    gate_event = OpenClEvent(commands, gate)
    commands.wait_on_device([gate_event])
    try:
        decode(range(10, 30))
        assert cache.totals["copied"] == n_copied + MAX_COPIES
    finally:
        loader.clSetUserEventStatus(ctypes.c_void_p(gate), 0)
    card.copy_queue.wait()
    n_hits = cache.totals["hits"]
    decode(range(30, 40))
    assert cache.totals["hits"] > n_hits


def test_the_first_run_check_finds_a_fault_that_only_hits_show(family, monkeypatch):
    class Passes(list):
        def note_pass(self, launched, excess):
            self.append(excess)

    executor = context_for(family("deepseek2")[0], EVICTING_MIB)._executor
    plan = executor.memory_plan
    passes = Passes()
    first_run.check_expert_cache(executor.device, plan, plan.facts, passes, np.random.default_rng(0))
    assert len(passes) > 1
    start = executor.device.copy_queue.start
    monkeypatch.setattr(
        executor.device.copy_queue,
        "start",
        lambda copies: start([copies[0]._replace(source=copies[1].source), *copies[1:]]),
    )
    with pytest.raises(Mismatch):
        first_run.check_expert_cache(executor.device, plan, plan.facts, passes, np.random.default_rng(0))


def test_run_reports_the_hits(cli, family):
    flags = "run", "-m", family("qwen3moe")[0], "-p", "It was", "-n", 16, "--temp", 0, "-ctk", "f32", "-ctv", "f32"
    cached = cli(*flags, "-cmoe", "--moe-cache-mib", AMPLE_MIB, "--explain")
    assert cached.out == cli(*flags).out
    assert "expert cache: room for 12 of 12 experts" in cached.err
    assert "were hits" in cached.err


@pytest.mark.parametrize(("flags", "reason"), [([], "no layer runs on the card with"), (["-cmoe"], "it is too small")])
def test_a_cache_that_can_hold_nothing_gets_a_notice(cli, family, flags, reason):
    status, _, err = cli("plan", "-m", family("qwen3moe")[0], "--for", "b580", "--moe-cache-mib", 1, *flags)
    assert status == 0
    assert f"note: --moe-cache-mib 1 is ignored: {reason}" in err

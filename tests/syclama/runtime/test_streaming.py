"""These test streaming in prefill. Two SYCL contexts on the CPU device stand in for a card and the CPU."""

import ctypes
import json
from dataclasses import replace

import numpy as np
import pytest

import gguf_io
import syclama
from bench.speed.synthetic import describe
from graphs.tuning.streaming import LINK_KEY, VARIANT
from sycl_backend import Device, Error
from sycl_backend.generations import CARDS
from sycl_backend.opencl_commands import OpenClCommands
from syclama.context import Context
from syclama.devices import Devices
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.fit import affordable_plan, plan_memory
from syclama.runtime.host_jobs import LookUpJob
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.runner import DeviceRunner
from syclama.runtime.settings import ContextSettings
from syclama.runtime.streaming import buffers
from syclama.runtime.streaming.host_mixers import MixerJob
from syclama.runtime.streaming.policy import StreamingPolicy
from tests.support.holding import held_queue
from tests.support.models import random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(100)
MIN_BATCH = 9


def context_for(path, **options):
    options = {"device": "cpu", "op_offload_min_batch": MIN_BATCH} | options
    devices = Devices(Placement.from_options(PlacementOptions.from_keywords(options)))
    network = devices.describe(gguf_io.read(path))
    settings = ContextSettings.parse(n_ctx=128, type_k="f32", type_v="f32", n_ubatch=40)
    return Context(devices.load(plan_memory(devices.device, network, settings)), frozenset)


@pytest.fixture
def host_jobs(monkeypatch):
    """The types of the jobs that the CPU has been given."""
    seen = set()
    run_job = DeviceRunner.run_job

    def watched(runner, job, n_rows):
        seen.add(type(job))
        run_job(runner, job, n_rows)

    monkeypatch.setattr(DeviceRunner, "run_job", watched)
    return seen


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss", {"cpu_moe": True, "n_gpu_layers": 1}),
        ("qwen35moe", {"n_gpu_layers": 2, "n_cpu_moe": 3}),
        ("gemma3", {"n_gpu_layers": 1}),
        ("nemotron-latent", {"n_gpu_layers": 3, "cpu_moe": True}),
        ("deepseek2", {"n_gpu_layers": 1, "cpu_moe": True}),
        ("deepseek2", {"override_tensor": ["attn_.*weight=CPU", "ffn_(up|gate)=CPU", "token_embd=CPU"]}),
    ],
)
@pytest.mark.exhaustive(unless={"name": ["gpt-oss", "qwen35moe"]})
def test_streamed_batches_give_transformers_logits(family, host_jobs, name, options):
    path, reference = family(name)
    context = context_for(path, **options)
    expected = transformers_logits(reference, TOKENS)
    # These are two full batches, and one that is padded from 35 rows to 36 and has one output.
    logits = context.eval(TOKENS[:40], all_logits=True)
    assert worst_nmse(logits, expected[:40]) <= 1e-5
    assert worst_nmse(context.eval(TOKENS[40:75]), expected[74]) <= 1e-5
    assert context._executor.runners[-1]._latest_batch.sizes.n_rows == 36
    assert host_jobs <= {MixerJob, LookUpJob}
    # Small batches go on from the same caches on the CPU, and a large one may follow them.
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS[75:], [8, 9])])
    assert worst_nmse(logits, expected[75:]) <= 1e-5
    assert context._executor.n_streamed_batches == 3


def test_weights_are_rearranged_in_pieces_for_a_card_with_other_lanes(family, monkeypatch):
    path, reference = family("qwen3moe")
    host_lanes = Placement().backend.host_facts().hardware.lanes
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-8" if host_lanes == 16 else "gpu-16")
    monkeypatch.setenv("SYCLAMA_MATMUL", "own")
    monkeypatch.setattr(buffers, "_PIECE_BYTES", 1)
    context = context_for(path, cpu_moe=True, n_gpu_layers=1, op_offload_min_batch=5)
    assert worst_nmse(context.eval(TOKENS[:5], all_logits=True), transformers_logits(reference, TOKENS[:5])) <= 1e-5
    assert context._executor.n_streamed_batches == 1


def test_drafts_and_several_sequences_give_the_text_of_one_device(family):
    path, _ = family("qwen35moe")
    prompts = [TOKENS[:30] * 2, TOKENS[30:47], TOKENS[50:53] * 5]
    options = {"n_ctx": 512, "n_parallel": 3, "n_ubatch": 40, "type_k": "f32", "type_v": "f32", "device": "cpu"}
    sampling = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    with syclama.LLM(path, spec_type="none", **options) as llm:
        expected = [reply.tokens for reply in llm.complete(prompts, **sampling)]
    placed = {"n_gpu_layers": 2, "cpu_moe": True, "op_offload_min_batch": 4, "model_draft": path}
    with syclama.LLM(path, **options, **placed) as llm:
        assert [reply.tokens for reply in llm.complete(prompts, **sampling)] == expected
        assert llm._engine.stats().totals["accepted_tokens"]
        assert llm._engine.executor.n_streamed_batches > 3  # Prefill takes three, and the others verify drafts.


def test_no_kernel_reads_a_buffer_while_its_copy_is_held_open(family):
    path, reference = family("qwen3moe")
    context = context_for(path, cpu_moe=True)
    card = context._executor.device
    # The buffers now hold the last layer's weights, which a kernel that started early would take for the first's.
    context.eval(TOKENS[:40])
    context.truncate(0)
    with held_queue(card.copy_queue.commands) as released:
        logits = context.eval(TOKENS[:40])
        assert released.is_set()
    assert worst_nmse(logits, transformers_logits(reference, TOKENS[:40])[-1]) <= 1e-5


def test_no_copy_overwrites_a_buffer_while_a_kernel_is_held_open(family):
    context = context_for(family("qwen3moe")[0], cpu_moe=True)
    context.eval(TOKENS[:40])
    runner = context._executor.runners[-1]
    buffer = runner.memory_plan.streaming_buffers[0]
    contents = np.ctypeslib.as_array((ctypes.c_uint8 * buffer.nbytes).from_address(buffer.address))
    contents[:] = 0
    graph = runner._executables[runner._latest_batch.key]
    with held_queue(runner.device.commands) as released:
        graph.run()
        assert not released.is_set(), "the host has waited for the card"
        while True:
            is_overwritten = contents.any()
            if released.is_set():
                break
            assert not is_overwritten
    runner.device.wait()
    assert contents.any()


@pytest.mark.parametrize("n_copies", [1, 2, 4])
def test_ctrl_c_between_copies_leaves_the_context_right(family, monkeypatch, n_copies):
    path, reference = family("qwen3moe")
    context = context_for(path, cpu_moe=True)
    queue = context._executor.device.copy_queue.commands
    events = []

    def interrupted(*arguments, **keywords):
        events.append(OpenClCommands.copy(queue, *arguments, **keywords))
        if len(events) == n_copies:
            raise KeyboardInterrupt
        return events[-1]

    monkeypatch.setattr(queue, "copy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        context.eval(TOKENS[50:90])
    assert worst_nmse(context.eval(TOKENS[:40]), transformers_logits(reference, TOKENS[:40])[-1]) <= 1e-5


def test_weights_are_pinned_once_or_else_copied_from_ordinary_memory(family, monkeypatch, caplog):
    path, reference = family("qwen3moe")

    def memory_types(context):
        matrices = context._executor.memory_plan.network.streamed.matrices
        assert not any(buffer.address for each in matrices for buffer in each.on_card.buffers)
        return {type(buffer.allocation).__name__ for each in matrices for buffer in each.on_host.buffers}

    assert memory_types(context_for(path, cpu_moe=True)) == {"Buffer"}
    monkeypatch.setattr(Device, "try_to_pin", lambda card, nbytes: None)
    with caplog.at_level("INFO"):
        context = context_for(path, cpu_moe=True)
    assert memory_types(context) == {"_Allocation"}
    assert "would not pin" in caplog.text
    assert worst_nmse(context.eval(TOKENS[:40]), transformers_logits(reference, TOKENS[:40])[-1]) <= 1e-5


def test_the_crossing_follows_the_link_and_the_cpu(family):
    path, _ = family("qwen3moe")
    placement = Placement(cpu_moe_layers=99)
    network = placement.shard_for(gguf_io.read(path), CARDS["b580"])
    settings = ContextSettings.parse(n_ctx=4096)

    def crossing(network=network, **tuning):
        return MemoryPlan(network, CARDS["b580"].with_tuning(**tuning), settings).crossing()

    # An f32 weight is 4 bytes on the link, and 2 operations for each token that uses its expert.
    share = network.hparams.size("expert_used_count") / network.hparams.size("expert_count")
    assert crossing().n_tokens == np.ceil(4 / 12e9 / (2 * share / 1e12))
    slower = crossing(rates=frozenset([(LINK_KEY, 3e9)]))
    assert slower.n_tokens == np.ceil(4 / 3e9 / (2 * share / 1e12))
    assert slower.reason == "link 3.0 GB/s, measured; CPU 1,000 GOP/s, assumed"
    assert crossing(rejected=frozenset([VARIANT])).n_tokens is None
    placement = replace(placement, streaming=StreamingPolicy(forced_min_batch=7))
    forced = placement.shard_for(gguf_io.read(path), CARDS["b580"])
    with pytest.raises(Error, match="leave out --op-offload-min-batch"):
        crossing(forced, rejected=frozenset([VARIANT]))


def test_plan_counts_the_buffers_and_shows_the_crossing(cli, family, monkeypatch):
    path, _ = family("qwen3moe")
    flags = "plan", "-m", path, "--for", "b580", "-cmoe", "-c", 4096

    def planned(*more):
        return json.loads(cli(*flags, "--json", *more).out)

    sizes = {name: tensor.nbytes for name, tensor in gguf_io.read(path).tensors.items() if "_exps" in name}
    streamed = planned()
    assert streamed["streaming"]["bytes_per_batch"] == sum(sizes.values())
    one_layer = sum(size for name, size in sizes.items() if name.startswith("blk.0."))
    # Small weights are one piece each, so rearranging them doubles their buffers.
    assert streamed["streaming"]["buffer_bytes"] in (one_layer, 2 * one_layer)
    off = planned("--no-op-offload")
    assert off["streaming"] is None
    assert streamed["workspace_bytes"] >= off["workspace_bytes"] + one_layer
    assert "GB/s, assumed" in cli(*flags).out
    assert planned("--op-offload-min-batch", 77)["streaming"]["min_batch"] == 77
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", "55")
    assert planned()["streaming"]["min_batch"] == 55
    monkeypatch.setenv("GGML_OP_OFFLOAD_MIN_BATCH", "many")
    assert cli(*flags).err.count("\n") == 1
    assert "cannot be combined" in cli(*flags, "--no-op-offload", "--op-offload-min-batch", 8).err


def test_the_default_batch_passes_4096_only_where_the_link_takes_the_time():
    file = describe("qwen3-30b-a3b:q4_k_m")

    def default_batch(placement, **keywords):
        network = placement.shard_for(file, CARDS["b70"])
        settings = ContextSettings.parse(n_ctx=16384, **keywords)
        return affordable_plan(network, CARDS["b70"], settings, lambda plan: 16 << 30).settings.n_ubatch

    assert default_batch(Placement(cpu_moe_layers=48)) == 8192
    assert default_batch(Placement(cpu_moe_layers=48), n_batch=4096) == 4096
    assert default_batch(Placement(cpu_moe_layers=8)) == 4096

"""These test -ot and --n-cpu-ffn: which tensors they name, and that the CPU then multiplies by those for the card."""

import functools
import json
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import gguf_io
import syclama
from bench.speed import synthetic
from sycl_backend import Error
from sycl_backend.generations import CARDS
from syclama.models import declare_network
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.runner import DeviceRunner
from tests.support.models import random_tokens, transformers_logits, worst_nmse
from tests.syclama.runtime.test_offload import context_for

TOKENS = random_tokens(50)
EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@functools.cache
def whole_model():
    return declare_network(synthetic.describe("synthetic:qwen3-30b-a3b:q4_k_m"), CARDS["b580"])


def offloaded(**keywords):
    return Placement.from_options(PlacementOptions(**keywords)).offload_of(whole_model()).tensors


def in_layers(layers, *names):
    return {f"blk.{layer}.{name}.weight" for layer in layers for name in names}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (".ffn_.*_exps.=CPU", in_layers(range(48), *EXPERTS)),
        ("EXPS=cuda_host,", in_layers(range(48), *EXPERTS)),
        (".ffn_(up|down)_exps.=CPU", in_layers(range(48), *EXPERTS)),
        (r"\.(6|7|8)\.ffn_(gate|up|down)_exps.=CPU", in_layers((6, 7, 8), *EXPERTS)),
        (r"blk\.(1[0-9]|2[0-9])\.ffn_.*=CPU", in_layers(range(10, 30), *EXPERTS, "ffn_gate_inp")),
        (r"blk\.[0-3]?[0-9]\.=CUDA0, exps=CPU", in_layers(range(40, 48), *EXPERTS)),
        ([r"blk\.[0-3]?[0-9]\.=SYCL0", "exps=CPU"], in_layers(range(40, 48), *EXPERTS)),
        (r"blk\.4{1,2}\.attn_(?=k)=CPU", in_layers((4, 44), "attn_q", "attn_k", "attn_v")),
        ("token_embd=CPU", {"token_embd.weight"}),
        ("output=CPU", {"output.weight", *in_layers(range(48), "attn_output")}),
        ("norm=CPU", set()),
    ],
)
def test_patterns_name_tensors_as_in_llama_cpp(overrides, expected):
    assert offloaded(override_tensor=overrides) == expected


def test_a_pattern_goes_before_the_counts_of_layers():
    assert offloaded(n_cpu_moe=3, override_tensor=r"blk\.1\.=SYCL0") == in_layers((0, 2), *EXPERTS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("exps", "needs PATTERN=BUFFER_TYPE"),
        ("exps=CPU,attn", "needs PATTERN=BUFFER_TYPE"),
        ("exps=RAM", "no buffer type 'RAM'"),
        ("ffn_(up=CPU", "is not a regular expression"),
        ("(" * 5000 + ")" * 5000 + "=CPU", "is not a regular expression"),
        ("((a{999}){999}){999}=CPU", "repeats more than"),
        (r"(.|.|..)*(.|.|..)*(.|.|..)*\1\2\3[#%]=CPU", "takes too long"),
        ("a" * 70000 + "=CPU", "at most"),
        ({"exps": "CPU"}, "a string or a list"),
    ],
    ids=range(9),
)
def test_a_bad_override_is_an_error(monkeypatch, overrides, message):
    monkeypatch.setattr("syclama.runtime.offloaded_tensors._MAX_SEARCH_SECONDS", 0.05)
    with pytest.raises(Error, match=message):
        offloaded(override_tensor=overrides)


@pytest.mark.parametrize(
    ("name", "flags", "notice"),
    [
        ("qwen2", "-ot exps=CPU", "-ot exps=CPU is ignored: it matches no tensor"),
        ("qwen2", "-ot norm=CPU", "-ot norm=CPU is ignored: it matches only small tensors"),
        ("qwen2", "-ot ffn=CPU -ot ffn_up=SYCL0", "-ot ffn_up=SYCL0 is ignored: an earlier pattern"),
        ("qwen2", "-ot ffn=SYCL0 -ngl 1", "-ot ffn=SYCL0 does not apply to the layers that -ngl"),
        ("qwen2", "-ot ffn_up=CPU", "blk.0.ffn_gate.weight and 1 more go to the CPU too"),
        ("qwen2", "-ot token_embd=CPU", "the CPU runs the output layer too"),
        ("qwen3moe", "-ncffn 2", "--n-cpu-ffn 2 is ignored"),
        ("gpt-oss", "-ot exps.weight=CPU,token_embd=CPU", None),
    ],
)
def test_an_override_that_does_less_or_more_than_it_says_gets_a_notice(cli, family, name, flags, notice):
    status, _, err = cli("plan", "-m", family(name)[0], "--for", "b580", *flags.split())
    assert status == 0
    assert err.startswith(f"note: {notice}") and err.count("\n") == 1 if notice else err == ""


def test_the_weights_are_held_once(cli, family, monkeypatch):
    path = family("qwen2")[0]
    tensors = gguf_io.read(path).tensors

    def weights_bytes(*flags):
        parts = json.loads(cli("plan", "-m", path, "--for", "b580", "--json", *flags).out)["parts"]
        return [part["weights_bytes"] for part in parts]

    (whole,) = weights_bytes()
    moved = sum(tensors[name].nbytes for name in in_layers([0], "ffn_gate", "ffn_up", "ffn_down"))
    assert weights_bytes("-ncffn", 1) == [whole - moved, pytest.approx(moved, abs=1024)]
    monkeypatch.setenv("LLAMA_ARG_OVERRIDE_TENSOR", "token_embd=CPU")
    moved = tensors["token_embd.weight"].nbytes  # It is the output layer too.
    assert weights_bytes() == [whole - moved, pytest.approx(moved, abs=1024)]


@pytest.fixture
def jobs(monkeypatch):
    """This counts the round trips of each kind."""
    counts = Counter()
    run_job = DeviceRunner.run_job

    def counted(runner, job, n_rows):
        counts[type(job).__name__.removesuffix("Job")] += 1
        run_job(runner, job, n_rows)

    monkeypatch.setattr(DeviceRunner, "run_job", counted)
    return counts


@pytest.mark.parametrize(
    ("name", "layers", "pattern", "trips"),
    [
        ("gemma3", None, r"ffn_(up|gate|down)", {"FeedForward": 6}),
        ("gemma3", 2, r"token_embd|ffn_down", {"Matmul": 3}),
        ("gemma4", None, r"per_layer_token_embd.weight", {"LookUp": 1}),
        ("gemma4moe", None, r"ffn_", {"FeedForward": 2, "Matmul": 2, "Experts": 2}),
        ("qwen35moe", None, r"ffn_|ssm|output", {"FeedForward": 3, "Matmul": 6}),
        ("nemotron-latent", None, r"exps|shexp|token_embd", {"LookUp": 1, "FeedForward": 2, "Experts": 2}),
        ("deepseek2", None, r".", {"LookUp": 1, "FeedForward": 2, "Matmul": 11}),
    ],
)
@pytest.mark.exhaustive(unless={"name": ["gemma3", "deepseek2"]})
def test_offloaded_tensors_give_transformers_logits(family, tmp_path, jobs, name, layers, pattern, trips):
    path, reference = family(name)
    context = context_for(path, gpu_layers=layers, tensor_overrides=(f"{pattern}=CPU",))
    expected = transformers_logits(reference, TOKENS)
    assert worst_nmse(context.eval(TOKENS[:45], all_logits=True), expected[:45]) <= 1e-5
    context.save(tmp_path / "cache")
    for each in (context_for(path), context):
        each.restore(tmp_path / "cache")
        assert worst_nmse(each.eval(TOKENS[45:49]), expected[48]) <= 1e-5
    jobs.clear()
    assert worst_nmse(context.eval(TOKENS[49:]), expected[49]) <= 1e-5
    assert jobs == trips


@pytest.mark.parametrize(("pattern", "runs_ahead"), [("token_embd", True), ("ffn_|output", False)])
def test_several_sequences_on_the_gpu_kernels_generate_what_transformers_does(family, monkeypatch, pattern, runs_ahead):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    path, reference = family("qwen3")
    llm = syclama.LLM(path, type_k="f32", type_v="f32", n_ctx=256, n_parallel=3, override_tensor=f"{pattern}=CPU")
    assert llm._engine.loop.core.executor.can_run_ahead([]) == runs_ahead
    prompts = [TOKENS[:2], TOKENS[2:5], TOKENS[5:12]]
    for prompt, result in zip(prompts, llm.complete(prompts, max_tokens=5, temperature=0), strict=True):
        logits = transformers_logits(reference, np.array([*prompt, *result.tokens]))
        assert list(result.tokens) == logits[len(prompt) - 1 : -1].argmax(1).tolist()


def test_a_round_trip_is_one_copy_each_way_and_one_wait(family, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    context = context_for(family("qwen3")[0], cpu_ffn_layers=1)
    card = context._executor.device
    transfers = context._executor.memory_plan.transfers
    assert type(transfers.to_host.allocation.allocation).__name__ == "MemoryUSMHost"
    context.eval(TOKENS[:1])
    calls = mock.Mock()
    run_job = DeviceRunner.run_job
    monkeypatch.setattr(DeviceRunner, "run_job", lambda *arguments: calls.job() and run_job(*arguments))
    for name in ("copy", "wait", "read_into", "write"):
        getattr(calls, name).side_effect = getattr(card, name)
        monkeypatch.setattr(card, name, getattr(calls, name))
    context.eval(TOKENS[1:2])
    job = calls.mock_calls.index(mock.call.job())
    row_bytes = 4 * context._executor.memory_plan.network.n_embd
    assert calls.mock_calls[job - 2 : job + 2] == [
        mock.call.copy(transfers.to_host, mock.ANY, row_bytes),
        mock.call.wait(),
        mock.call.job(),
        mock.call.copy(mock.ANY, transfers.from_host, row_bytes),
    ]
    assert [name for name, *_ in calls.mock_calls].count("read_into") == 1  # That reads the logits.

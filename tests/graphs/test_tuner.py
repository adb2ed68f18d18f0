"""These tests run the tuner on the CPU device, with faults injected into the kernels that it tries."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import syclama
from bench.ops import reference
from bench.ops.cli import main as test_ops
from graphs.tuning import Tuner, tuner_of
from sycl_backend import Backend, default_backend
from sycl_backend.backend import use_backend
from sycl_backend.errors import DeviceFault, OutOfMemory
from sycl_backend.onednn import MatmulCall
from sycl_backend.onednn.sdpa import Sdpa
from syclama.cli import main
from syclama.runtime.fit import benchmarks_of, kernel_choices
from tests.support.building import FaultInjectingCompiler
from tests.support.devices import fresh_device
from tests.support.models import random_tokens, transformers_logits, with_weights_of, worst_nmse

test_ops.__test__ = False
ROOT = Path(__file__).resolve().parents[2]
Q, K, V = (np.random.default_rng(seed).standard_normal((40, 2, 32), np.float32) for seed in range(3))
OWN, COMPRESSED, HALVES = (f"{kind} matmul of q8_0 weights" for kind in ("cpu", "oneDNN compressed", "oneDNN FP16"))
# These patterns select the kernel that gets a fault. The two statements after them are faults.
IN_OWN = r"void matmul\("
IN_COMPRESSED = r"WEIGHT_BITS 8\n.*void stage_weights\("
SLOW = "for (volatile int spin = 0; spin < 3000000; spin += 1);"
ENDLESS = "for (volatile int spin = 0; spin < 3000000; spin += 0);"
TOKENS = random_tokens(70)


@pytest.fixture
def backend(kernel_folder, tmp_path, monkeypatch):
    """Return a function that makes a fresh backend, as a new process would, whose compiler injects `faults`."""
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    usual = default_backend()
    yield lambda faults={}: use_backend(Backend(FaultInjectingCompiler(kernel_folder, faults), tmp_path))
    use_backend(usual)


@pytest.fixture(scope="module")
def model(tiny_llama):
    """Return a model file, and the logits that it should give."""
    path, reference = tiny_llama("q8_0", num_hidden_layers=1)
    return path, transformers_logits(with_weights_of(path, reference), TOKENS)


def checked_context(model, device):
    """Load the model on `device`, check its logits, and return the context."""
    context = syclama.load(model[0], device).context(70, attn="tiled")
    assert worst_nmse(context.eval(TOKENS, all_logits=True), model[1]) < 2e-3
    return context


def chosen(context):
    """Return the variants that won the timings of prefill matmuls."""
    return {variant for key, variant in context._memory_plan.facts.tuning.fastest if key.operation == "prefill matmul"}


def attend(device, q=Q, **options):
    cache = syclama.KVCache(2, 32, 40, device=device)
    cache.append(K, V)
    assert worst_nmse(syclama.attention(q, cache, **options), reference.attention(q, K, V)[0]) < 1e-5
    return syclama.plan_attention(q, cache, **options)


def entries(folder):
    """Read the journal from the disk, as pairs of a key and an entry. Each file starts with a checksum."""
    return [json.loads(path.read_bytes()[32:]) for path in folder.glob("tuning/*") if "." not in path.name]


def test_a_slow_candidate_and_a_wrong_one_are_passed_over_and_that_is_remembered(backend, model, monkeypatch, tmp_path):
    faults = {IN_OWN: SLOW, IN_COMPRESSED: "return;"}
    with pytest.warns(UserWarning, match=f"{COMPRESSED} is passed over: its results are wrong"):
        context = checked_context(model, backend(faults).open("cpu"))
    assert chosen(context) == {HALVES}
    assert f"{HALVES}, the fastest of 2" in next(kernel_choices(context._executor.device, context._memory_plan))

    monkeypatch.setattr(Tuner, "_attempt", None)
    with pytest.warns(UserWarning, match=f"{COMPRESSED} is passed over"):
        assert chosen(checked_context(model, backend(faults).open("cpu"))) == {HALVES}
    monkeypatch.delenv("SYCLAMA_TUNE")
    assert chosen(checked_context(model, backend(faults).open("cpu"))) == {HALVES}
    assert test_ops(["-o", "RMS_NORM", "--report", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert COMPRESSED in report["tuning"]["faults"] and HALVES in report["device"]["fastest"].values()
    monkeypatch.setenv("SYCLAMA_TUNE", "off")
    assert chosen(checked_context(model, backend().open("cpu"))) == set()


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_the_cpu_is_tuned_only_on_request(backend, model, monkeypatch, tmp_path, mode):
    monkeypatch.setenv("SYCLAMA_TUNE", mode)
    checked_context(model, backend().open("cpu"))
    assert not entries(tmp_path)


def test_tune_prints_each_candidate_beside_the_limits_and_a_run_explains_its_choices(backend, model, capsys):
    backend({IN_COMPRESSED: "return;"})
    assert main(["tune", "-m", str(model[0]), "-c", "70"]) == 0
    out = capsys.readouterr().out
    assert "measured limits" in out and f"  {COMPRESSED}: passed over: its results are wrong" in out
    for variant in (OWN, HALVES, "tiled", "split", "onednn"):
        assert any(line[2:].startswith(f"{variant}: ") and line.endswith(" limit") for line in out.splitlines())
    backend()
    assert main(["tune", "-m", str(model[0]), "-c", "70", "--attn", "tiled"]) == 0
    assert "passed over" not in capsys.readouterr().out


@pytest.mark.parametrize(("stop", "blamed"), [(signal.SIGKILL, True), (signal.SIGINT, False)])
def test_a_candidate_that_a_process_died_in_is_left_out(backend, model, kernel_folder, tmp_path, stop, blamed):
    faults = {IN_COMPRESSED: ENDLESS if blamed else SLOW}
    program = (
        "import pathlib, signal, sys, syclama.cli, sycl_backend.backend as b, tests.support.building as t\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's background job inherits it ignored
        f"compiler = t.FaultInjectingCompiler(pathlib.Path({str(kernel_folder)!r}), {faults!r})\n"
        f"b.use_backend(b.Backend(compiler, pathlib.Path({str(tmp_path)!r})))\n"
        f"sys.exit(syclama.cli.main(['tune', '-m', {str(model[0])!r}, '-c', '70']))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not any(
                key[2] == COMPRESSED and "begun" in entry for key, entry in entries(tmp_path)
            ):
                time.sleep(0.01)
            process.send_signal(stop)
            assert process.wait(120) == (-stop if blamed else 128 + stop)
        finally:
            process.kill()
    with warnings.catch_warnings(record=True, action="always") as caught:
        context = checked_context(model, backend(faults if blamed else {}).open("cpu"))
    assert any("hung or died" in str(warning.message) for warning in caught) == blamed
    assert (COMPRESSED in context._memory_plan.facts.tuning.rejected) == blamed


def test_timing_stops_when_its_time_is_up_and_is_not_taken_up_at_the_next_start(backend, model, monkeypatch):
    monkeypatch.setenv("SYCLAMA_TUNE", "off")
    benchmarks = benchmarks_of(checked_context(model, backend().open("cpu"))._memory_plan)
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    steps = []
    assert not Tuner(backend().open("cpu"), seconds=0).tune(benchmarks, lambda *step: steps.append(step[1:])).speeds
    assert steps[0] == (0, 2 * len(benchmarks)) and steps[-1] == (2 * len(benchmarks),) * 2
    assert not Tuner(backend().open("cpu")).tune(benchmarks).speeds


def test_correct_kernels_pass_without_a_warning_and_are_tried_again_for_a_new_driver(backend, tmp_path):
    with warnings.catch_warnings(action="error"):
        assert "plain" not in attend(fresh_device(backend()), Q[-1:]).detail
        tried = len(entries(tmp_path))
        attend(fresh_device(backend()), Q[-1:])
        assert len(entries(tmp_path)) == tried > 0
        attend(fresh_device(backend(), driver="a newer one"), Q[-1:])
        assert len(entries(tmp_path)) == 2 * tried


@pytest.mark.parametrize(
    ("fault", "reason"), [("return;", "results are wrong"), ("no_such_name;", "could not build.*no_such_name")]
)
def test_a_faulty_kernel_gives_way_to_the_plain_one(backend, fault, reason):
    with pytest.warns(UserWarning, match=f"split attention .* is passed over.*{reason}"):
        assert "plain kernel" in attend(fresh_device(backend({"void attention_split": fault})), Q[-1:]).detail


def test_a_fault_that_the_plain_kernel_shares_is_found_too_and_blames_no_candidate(backend, tmp_path):
    with pytest.raises(syclama.Error, match=r"no kernel for .* works .* results are wrong"):
        attend(fresh_device(backend({r"void store\(": "q_stride = 0, q += 1;"})), Q[-1:])
    assert not entries(tmp_path)


def test_a_model_is_right_on_a_device_whose_delta_rule_and_matmul_are_not(backend, family):
    path, reference = family("qwen35moe")
    with pytest.warns(UserWarning) as caught:
        device = fresh_device(backend({r"void (delta_gpu|matmul_dot)\(": "return;"}))
        context = syclama.load(path, device).context(16, "f32", "f32", attn="split")
    replaced = {str(warning.message).split(", ")[1][:25] for warning in caught}
    assert replaced == {"dot matmul of f32 weights", "dot matmul of f32 experts", "delta rule with 2/4 heads"}
    assert worst_nmse(context.eval(range(5), all_logits=True), transformers_logits(reference, range(5))) < 1e-5


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_running_out_of_memory_is_not_held_against_a_kernel(backend, monkeypatch, tmp_path):
    device = fresh_device(backend())
    cache = syclama.KVCache(2, 32, 40, device=device)
    cache.append(K, V)
    with monkeypatch.context() as full, pytest.raises(syclama.Error, match="not enough memory"):
        full.setattr(device.commands, "submit", failing(OutOfMemory("not enough memory")))
        syclama.attention(Q[-1:], cache)
    assert not entries(tmp_path)
    with warnings.catch_warnings(action="error"):
        attend(device, Q[-1:])


def test_a_candidate_that_resets_the_device_is_left_out_from_the_next_start_on(backend, monkeypatch):
    device = fresh_device(backend())
    cache = syclama.KVCache(2, 32, 40, device=device)
    cache.append(K, V)
    monkeypatch.setattr(device.commands, "submit", failing(DeviceFault("it was reset")))
    with pytest.raises(syclama.Error, match=r"it was reset\. The next start leaves out split attention"):
        syclama.attention(Q[-1:], cache)
    with pytest.warns(UserWarning, match="passed over: it was reset"):
        attend(fresh_device(backend()), Q[-1:])


def wants_more_scratch(execute):
    return lambda self, ports, scratch, scratch_bytes: execute(self, ports, scratch, 0)


def forgets_the_log_sum_exp(execute):
    def faulty(self, ports, *scratch):
        execute(self, ports, *scratch)
        self._device.write(ports["lse"], np.zeros(64, np.float32))

    return faulty


@pytest.mark.parametrize(
    ("fault", "reason"), [(wants_more_scratch, "has not fused"), (forgets_the_log_sum_exp, "wrong")]
)
def test_the_planner_passes_over_a_onednn_that_fails_its_trial(backend, monkeypatch, fault, reason):
    monkeypatch.setattr(Sdpa, "execute", fault(Sdpa.execute))
    device = backend().open("cpu")
    with pytest.warns(UserWarning, match=f"oneDNN's attention .*{reason}"):
        plan = attend(device, path="onednn")
    assert plan.path == "tiled" and "failed its trial" in str(plan)
    with pytest.raises(syclama.Error, match=r"fused cannot run: .* failed its trial"):
        attend(device, path="fused")


def test_attention_goes_on_when_onednn_fails_on_a_real_shape(backend, family, monkeypatch, tmp_path):
    monkeypatch.delenv("SYCLAMA_TUNE")
    path, reference = family("qwen35")
    loaded = syclama.load(path, backend().open("cpu"))
    monkeypatch.setattr(Sdpa, "execute", failing(syclama.Error("oneDNN failed")))
    with pytest.raises(syclama.Error, match="oneDNN failed"):
        loaded.context(70, attn="fused").eval(TOKENS)
    context = loaded.context(70, n_ubatch=35, attn="onednn")
    with pytest.warns(UserWarning, match="oneDNN's attention .* gives way .*: oneDNN failed") as caught:
        assert worst_nmse(context.eval(TOKENS, all_logits=True), transformers_logits(reference, TOKENS)) < 1e-4
    assert len(caught) == 1 and [plan.path for plan in context.plans] == ["tiled"] and not entries(tmp_path)


def test_matmul_goes_on_when_onednn_fails_on_a_real_shape_unless_it_was_asked_for(backend, model, monkeypatch):
    device = backend({IN_OWN: SLOW}).open("cpu")
    context = syclama.load(model[0], device).context(70, attn="tiled")
    winners = chosen(context)
    assert OWN not in winners
    monkeypatch.setattr(MatmulCall, "primitive", failing(syclama.Error("oneDNN failed")))
    with pytest.warns(UserWarning, match="oneDNN .* gives way"):
        assert worst_nmse(context.eval(TOKENS, all_logits=True), model[1]) < 2e-3
    assert tuner_of(device).facts().tuning.rejected == winners
    monkeypatch.setitem(os.environ, "SYCLAMA_MATMUL", "oneDNN")
    with pytest.raises(syclama.Error, match="oneDNN failed"):
        checked_context(model, backend().open("cpu"))


@pytest.mark.parametrize("name", ["TUNE", "MATMUL"])
def test_a_wrong_setting_is_named(backend, model, monkeypatch, name):
    monkeypatch.setenv(f"SYCLAMA_{name}", "quick")
    with pytest.raises(syclama.Error, match=f"SYCLAMA_{name} is 'quick', and may be"):
        checked_context(model, backend().open("cpu"))

"""The guard for untried hardware, on a CPU that runs the gpu family with faults planted in it."""

import warnings

import numpy as np
import pytest

import syclama
from bench.ops import reference
from sycl_backend import program
from sycl_backend.onednn.sdpa import Sdpa
from tests.support.devices import fresh_device
from tests.support.models import random_tokens, transformers_logits, worst_nmse

Q, K, V = (np.random.default_rng(seed).standard_normal((40, 2, 32), np.float32) for seed in range(3))


@pytest.fixture
def plant(monkeypatch):
    def edit(sound, faulty):
        def edited(facts, kernel, original=program.launch_text):
            text, entry = original(facts, kernel)
            return text.replace(sound, faulty), entry

        monkeypatch.setattr(program, "launch_text", edited)

    return edit


def attend(device, q=Q, **options):
    cache = syclama.KVCache(2, 32, 40, device=device)
    cache.append(K, V)
    assert worst_nmse(syclama.attention(q, cache, **options), reference.attention(q, K, V)[0]) < 1e-5
    return syclama.plan_attention(q, cache, **options)


def test_sound_kernels_pass_in_silence_and_are_tried_once_for_a_driver(monkeypatch, tmp_path):
    with warnings.catch_warnings(action="error"):
        assert "XMX's plain twin" in attend(fresh_device()).detail
    (verdict,) = (tmp_path / "trials").iterdir()
    verdict.write_text("it was remembered")
    with pytest.warns(UserWarning, match=f"on XMX .* is replaced .*: it was remembered.*delete {verdict}"):
        assert "without XMX" in attend(fresh_device()).detail
    with warnings.catch_warnings(action="error"):
        assert "XMX's plain twin" in attend(fresh_device(driver="a newer one")).detail


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [("own[j] - top + 0.1f", "results are wrong"), ("no_such_name", "could not build.*no_such_name")],
)
def test_a_faulty_kernel_gives_way_to_the_plain_one(plant, faulty, reason):
    plant("own[j] - top", faulty)
    with pytest.warns(UserWarning, match=f"split attention .* is replaced .*{reason}"):
        assert "plain kernel" in attend(fresh_device(), Q[-1:]).detail


def test_a_model_is_right_on_a_device_whose_delta_rule_and_experts_are_not(plant, family):
    plant("state[i] * rates.x", "state[i]")
    plant("? SLAB_ROW(row, first) : -1", "? row : -1")
    path, twin = family("qwen35moe")
    with pytest.warns(UserWarning) as caught:
        context = syclama.load(path, fresh_device()).context(16, "f32", "f32")
    replaced = [str(warning.message).split(", ")[1][:25] for warning in caught]
    assert replaced == ["dot matmul of f32 experts", "delta rule with 2/4 heads"]
    assert worst_nmse(context.eval(range(5), all_logits=True), transformers_logits(twin, range(5))) < 1e-3


def test_a_model_is_right_on_a_device_whose_xmx_is_not(plant, tiny_llama):
    path, twin = tiny_llama("f16")
    plant("sub_group_broadcast(value, k)", "sub_group_broadcast(value, k ^ 1)")
    model, tokens = syclama.load(path, fresh_device()), random_tokens(70)
    with pytest.warns(UserWarning) as caught:
        context = model.context(128)
    assert [str(warning.message).split(", ")[1][:22] for warning in caught] == [
        "xmx matmul of f16 weig",
        "tiled attention on XMX",
        "tiled attention withou",
    ]
    assert worst_nmse(context.eval(tokens, all_logits=True), transformers_logits(twin, tokens)) < 1e-3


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
def test_the_planner_passes_over_a_onednn_that_fails_its_trial(monkeypatch, fault, reason):
    monkeypatch.setattr(Sdpa, "execute", fault(Sdpa.execute))
    device = fresh_device()
    with pytest.warns(UserWarning, match=f"oneDNN's attention .*{reason}"):
        chosen = attend(device, path="onednn")
    assert chosen.path == "tiled" and "failed its trial" in str(chosen)
    with pytest.raises(syclama.Error, match=r"fused cannot run: .* failed its trial"):
        attend(device, path="fused")


@pytest.mark.parametrize("lanes", [8, 16])
def test_a_long_call_is_cut_into_launches_for_the_watchdog(lanes):
    rng, device = np.random.default_rng(0), fresh_device(flops_a_call=1, lanes=lanes)
    q, k, v = 3 * Q[:33], *rng.standard_normal((2, 2100, 2, 32), np.float32).astype(np.float16)
    bias = np.zeros((1, 33, 2100))
    bias[:, 0], bias[:, 1, :1500], bias[:, 2, 100:] = -np.inf, -np.inf, -np.inf
    cache, options = syclama.KVCache(2, 32, 2100, device=device), {"bias": bias, "sinks": np.array([5.0, 9])}
    cache.append(k, v)
    assert "in 4 launches" in syclama.plan_attention(q, cache, **options).detail
    for found, expected in zip(
        syclama.attention(q, cache, **options, return_lse=True), reference.attention(q, k, v, **options), strict=True
    ):
        assert found == pytest.approx(expected, abs=5e-3)

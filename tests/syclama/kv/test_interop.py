"""Tests `KVCache` and `attention` on dpnp arrays and PyTorch tensors, and with kernels that come as SPIR-V."""

import warnings

import numpy as np
import pytest
import torch

import syclama
from bench.ops import reference
from sycl_backend import Device, interop
from sycl_backend.runtime import dpctl
from tests.support.models import worst_nmse

Q = np.random.default_rng(0).standard_normal((40, 4, 64), np.float32)
K = np.random.default_rng(1).standard_normal((70, 2, 64), np.float32)
V = np.random.default_rng(2).standard_normal((70, 2, 64), np.float32)
EXPECTED, LSE = reference.attention(Q, K, V)


@pytest.fixture(scope="module")
def dpnp():
    import dpnp

    return dpnp


@pytest.fixture
def moved(monkeypatch):
    """This list gets the size of each copy between the host and a device."""
    sizes = []
    for name, index in (("write", 1), ("read_into", 0)):
        original = getattr(Device, name)

        def counting(self, *arguments, original=original, index=index):
            sizes.append(arguments[index].nbytes)
            return original(self, *arguments)

        monkeypatch.setattr(Device, name, counting)
    return sizes


def attend(q, k, v, **options):
    cache = syclama.KVCache(2, 64, 128, "f32", "f32", **options)
    cache.append(k[:30], v[:30])
    cache.append(k[30:], v[30:])
    return syclama.attention(q, cache, return_lse=True)


def other_queue():
    cpu = dpctl.SyclDevice("opencl:cpu")
    return dpctl.SyclQueue(dpctl.SyclContext([cpu]), cpu)


@pytest.mark.parametrize("kernels", ["cpu", "gpu-plain"])
@pytest.mark.parametrize("layout", ["dense", "heads first", "reversed", "gaps", "f16", "shared", "own context"])
def test_dpnp_arrays_are_used_in_place(dpnp, moved, monkeypatch, layout, kernels):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    queue = other_queue() if layout == "own context" else dpctl.SyclQueue("opencl:cpu")

    def put(array):
        return dpnp.asarray(
            np.ascontiguousarray(array), sycl_queue=queue, usm_type="shared" if layout == "shared" else "device"
        )

    arrange = {
        "heads first": lambda x: put(x.swapaxes(0, 1)).swapaxes(0, 1),
        "reversed": lambda x: put(x[::-1])[::-1],
        "gaps": lambda x: put(x.repeat(2, axis=2))[:, :, 1::2],
        "f16": lambda x: put(x.astype(np.float16)),
    }.get(layout, put)
    monkeypatch.setattr(Device, "allows_tuning", False)
    with warnings.catch_warnings(action="error"):
        out, lse = attend(*map(arrange, (Q, K, V)))
    assert isinstance(out, dpnp.ndarray) and out.sycl_queue == lse.sycl_queue == queue and max(moved) < 500
    assert max(worst_nmse(out.asnumpy(), EXPECTED), worst_nmse(lse.asnumpy(), LSE)) < 1e-5


def test_work_is_ordered_with_the_callers_queue(dpnp):
    cache = syclama.KVCache(2, 64, 128, "f32", "f32")
    queue = dpctl.SyclQueue("opencl:cpu")
    k, v, q, slow = (dpnp.asarray(x, sycl_queue=queue) for x in (K, V, Q, np.ones(1 << 24, np.float32)))

    def late(array):
        """Return a copy of `array` that is still being computed."""
        result = dpnp.zeros_like(array)
        result += array * dpnp.max(dpnp.cos(dpnp.sin(slow) * 0))
        return result

    late_k = late(k)
    cache.append(late_k, late(v))
    late_k[...] = 0
    assert worst_nmse((syclama.attention(late(q), cache) * 1).asnumpy(), EXPECTED) < 1e-5


def test_arrays_from_another_context_are_copied_with_one_warning(dpnp):
    queue = other_queue()
    with pytest.warns(UserWarning, match="copied through the host") as caught:
        out, _ = attend(*(dpnp.asarray(x, sycl_queue=queue) for x in (Q, K, V)), device="cpu")
    assert len(caught) == 1 and out.sycl_queue == queue and worst_nmse(out.asnumpy(), EXPECTED) < 1e-5


@pytest.fixture
def as_level_zero(monkeypatch, optimized):
    """Make the CPU device take SPIR-V alone, as a GPU does in a Level Zero context."""
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-16")
    monkeypatch.setattr(interop, "takes_source", lambda handle: False)
    monkeypatch.setattr(interop, "chip_of", lambda handle: "pvc")


def test_kernels_are_built_through_ocloc_where_source_is_not_taken(dpnp, as_level_zero, program, monkeypatch, moved):
    program("ocloc")
    monkeypatch.setattr(dpctl.program, "create_program_from_source", None)
    monkeypatch.setattr(Device, "allows_tuning", False)
    queue = other_queue()
    q, k, v = (dpnp.asarray(x, sycl_queue=queue) for x in (Q, K, V))
    with warnings.catch_warnings(action="error"):
        cache = syclama.KVCache(2, 64, 128, "q8_0", "q8_0", rotate=True)
        cache.append(k, v)
        assert worst_nmse(syclama.attention(q, cache).asnumpy(), EXPECTED) < 1e-3
    assert max(moved) < 500


def test_without_ocloc_they_are_copied_and_the_warning_says_why(dpnp, as_level_zero, monkeypatch):
    monkeypatch.setattr("sycl_backend.spirv.which", lambda name: None)
    queue = other_queue()
    with pytest.warns(UserWarning, match="copied through the host: .*ocloc on PATH"):
        out, _ = attend(*(dpnp.asarray(x, sycl_queue=queue) for x in (Q, K, V)))
    assert worst_nmse(out.asnumpy(), EXPECTED) < 1e-5
    with pytest.raises(syclama.Error, match="ocloc on PATH"):
        syclama.KVCache(2, 64, 128, device=queue)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pytorch_tensors_come_back_as_tensors(moved, dtype):
    q, k, v = (torch.from_numpy(x).transpose(0, 1).to(dtype).contiguous().transpose(0, 1) for x in (Q, K, V))
    with warnings.catch_warnings(action="error"):
        out, lse = attend(q, k, v, device="cpu")
    expected = reference.attention(*(x.float().numpy() for x in (q, k, v)))[0]
    assert out.dtype == lse.dtype == torch.float32 and max(moved) < 500 and worst_nmse(out.numpy(), expected) < 1e-9


def test_a_tensor_on_a_sycl_device_goes_through_dlpack(dpnp, moved):
    class Tensor:
        """It shows nothing but DLPack, as a tensor of torch.xpu does."""

        def __init__(self, array):
            self.array = array
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

        def __array_namespace__(self):
            return type("namespace", (), {"from_dlpack": lambda array: Tensor(dpnp.from_dlpack(array))})

    cache = syclama.KVCache(2, 64, 128, "f32", "f32")
    q, k, v = (Tensor(dpnp.asarray(x)) for x in (Q, K, V))
    cache.append(k, v)
    out = syclama.attention(q, cache, sinks=Tensor(dpnp.full(4, -99.0)))
    assert isinstance(out, Tensor) and max(moved) < 500 and worst_nmse(out.array.asnumpy(), EXPECTED) < 1e-9


def test_tensors_that_cannot_be_used_are_named():
    cache = syclama.KVCache(2, 64, 128)
    k = torch.from_numpy(K)
    for bad, fault in [(k.double(), "type float64"), (k.clone().requires_grad_(), "no_grad"), (k.to("meta"), "DLPack")]:
        with pytest.raises(syclama.Error, match=fault):
            cache.append(bad, k)

"""The attention that `perf --peer` compares with: PyTorch's, or that of intel-extension-for-pytorch (IPEX)."""

from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

from bench.ops.attention import Attention
from sycl_backend import Device, Error

# These are the values of --peer, and the names to print for them.
PEERS = {"torch": "PyTorch", "ipex": "IPEX"}


def _release(package: str, peer: str) -> str:
    """Return the major and minor version of an installed package, such as "2.8"."""
    try:
        return ".".join(metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        raise Error(f"--peer {peer} needs {package}: pip install {package}") from None


def import_peer(peer: str, device: Device) -> Any:
    """Import the peer, check that it can use the device, and return the `torch` module."""
    torch_release = _release("torch", peer)
    if peer == "ipex":
        # The extension ends the process if it is imported with another release of PyTorch, so check first.
        ipex_release = _release("intel-extension-for-pytorch", peer)
        if ipex_release != torch_release:
            raise Error(f"intel-extension-for-pytorch needs PyTorch {ipex_release}, and this is {torch_release}")
    torch = import_module("torch")
    if peer == "ipex":
        import_module("intel_extension_for_pytorch")
    if device.hardware.kind == "gpu" and not torch.xpu.is_available():
        raise Error("this PyTorch cannot use the GPU; install its XPU build")
    return torch


def peer_attention(peer: str, case: Attention, device: Device) -> Callable[[], object]:
    """Return a function that runs the peer's attention once at the case's sizes, and waits for it.

    The tensors are dense. They are f32 on a CPU and f16 on a GPU, as syclama's operands are.
    """
    torch = import_peer(peer, device)
    torch.set_num_threads(device.hardware.compute_units)
    on_gpu = device.hardware.kind == "gpu"
    placement = {"device": "xpu", "dtype": torch.float16} if on_gpu else {}
    q, k, v = (torch.from_numpy(x).transpose(0, 1).contiguous()[None].to(**placement) for x in case.random_inputs())
    # The peer gets the form that is easiest for it. A KV head's query heads are rows of one head, and there is no mask.
    q = q.reshape(1, case.nh, -1, case.hsk)
    # On a CPU the extension has its own operator. On a GPU it takes over PyTorch's function.
    if peer == "ipex" and not on_gpu:
        attend = torch.ops.torch_ipex.flash_attention
    else:
        attend = torch.nn.functional.scaled_dot_product_attention

    def run() -> None:
        attend(q, k, v)
        if on_gpu:
            torch.xpu.synchronize()

    return run

"""PyTorch's attention as a peer: its own, or that of intel-extension-for-pytorch."""

from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

from bench.ops.attention import Attention
from sycl_backend import Device, Error

PEERS = {"torch": "PyTorch", "ipex": "IPEX"}


def _series(package: str, peer: str) -> str:
    try:
        return ".".join(metadata.version(package).split(".")[:2])
    except metadata.PackageNotFoundError:
        raise Error(f"--peer {peer} needs {package}: pip install {package}") from None


def import_peer(peer: str, device: Device) -> Any:
    """Returns PyTorch."""
    own = _series("torch", peer)
    # Imported beside any other PyTorch, the extension ends the process.
    if peer == "ipex" and (wanted := _series("intel-extension-for-pytorch", peer)) != own:
        raise Error(f"intel-extension-for-pytorch needs PyTorch {wanted}, and this is {own}")
    torch = import_module("torch")
    if peer == "ipex":
        import_module("intel_extension_for_pytorch")
    if device.hardware.kind == "gpu" and not torch.xpu.is_available():
        raise Error("this PyTorch cannot use the GPU; install its XPU build")
    return torch


def peer_attention(peer: str, case: Attention, device: Device) -> Callable[[], object]:
    """PyTorch's SDPA on dense tensors: f32 on a CPU, as our operands are there, and f16 on a GPU."""
    torch, on_gpu = import_peer(peer, device), device.hardware.kind == "gpu"
    torch.set_num_threads(device.hardware.compute_units)
    place = {"device": "xpu", "dtype": torch.float16} if on_gpu else {}
    q, k, v = (torch.from_numpy(x).transpose(0, 1).contiguous()[None].to(**place) for x in case.random_inputs())
    # It gets its easiest form: a group's heads as more rows of one head, and no mask to read.
    q = q.reshape(1, case.nh, -1, case.hsk)
    # On a GPU the extension takes over PyTorch's function. On a CPU it has an operator of its own.
    own = peer == "ipex" and not on_gpu
    attend = torch.ops.torch_ipex.flash_attention if own else torch.nn.functional.scaled_dot_product_attention

    def run() -> None:
        attend(q, k, v)
        if on_gpu:
            torch.xpu.synchronize()

    return run

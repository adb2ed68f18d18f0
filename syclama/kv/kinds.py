"""The kinds of array that callers pass: where each one's values lie, and how a result of that kind is made."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sycl_backend import Error

_DLPACK_CPU, _DLPACK_ONEAPI = 1, 14


@dataclass(frozen=True)
class Given:
    """A caller's array, seen through NumPy if it is in host memory, and otherwise through dpnp."""

    view: Any
    type: str  # which may be bfloat16 where the view has int16
    restore: Callable[[Any], Any]  # from an array of the view's kind to one of the caller's
    is_numpy: bool = False

    @property
    def queue(self) -> Any:
        return getattr(self.view, "sycl_queue", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape)

    def on_host(self) -> np.ndarray:
        import ml_dtypes

        array = self.view.asnumpy() if self.queue else self.view
        return array.view(ml_dtypes.bfloat16) if self.type == "bfloat16" else array

    def empty_like(self, shape: tuple[int, ...]) -> "Given":
        if not self.queue:
            return replace(self, view=np.empty(shape, np.float32), type="float32")
        import dpnp

        return replace(
            self, view=dpnp.empty(shape, dtype="f4", usm_type=self.view.usm_type, sycl_queue=self.queue), type="float32"
        )

    def result(self) -> Any:
        return self.restore(self.view)


def is_foreign(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__")


def given(name: str, array: Any) -> Given:
    """Returns once the work that the caller has queued on `array` is complete."""
    if isinstance(array, np.ndarray):
        return Given(array, array.dtype.name if array.dtype.isnative else str(array.dtype), np.asarray, is_numpy=True)
    if not is_foreign(array):
        raise Error(f"{name} is a {type(array).__name__}, and must be a NumPy or dpnp array, or a DLPack tensor")
    try:
        found = _from_torch(array) if type(array).__module__.startswith("torch") else _from_array(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} cannot be read through DLPack: {error}") from None
    if found.queue:
        found.queue.wait()
    return found


def _view(array: Any) -> Any:
    if (kind := int(array.__dlpack_device__()[0])) == _DLPACK_CPU:
        return np.from_dlpack(array)
    if kind != _DLPACK_ONEAPI:
        raise BufferError("it is neither in host memory nor on a SYCL device")
    import dpnp

    return dpnp.from_dlpack(array)


def _from_array(array: Any) -> Given:
    if hasattr(array, "asnumpy") and hasattr(array, "sycl_queue"):
        return Given(array, array.dtype.name, lambda result: result)
    view = _view(array)
    maker = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    return Given(view, view.dtype.name, maker.from_dlpack if maker else lambda result: result)


def _from_torch(tensor: Any) -> Given:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise BufferError("it wants a gradient, which is not computed; use torch.no_grad()")
    if tensor.device.type == "xpu":
        torch.xpu.current_stream(tensor.device).synchronize()
    # Neither NumPy nor dpnp takes bfloat16 through DLPack.
    plain = tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()
    return Given(_view(plain), str(tensor.dtype).removeprefix("torch."), torch.from_dlpack)

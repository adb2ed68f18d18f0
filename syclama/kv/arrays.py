"""Gives callers' arrays one interface, whether they come from NumPy, dpnp, PyTorch or anything else with DLPack.

Nothing is copied here. A result goes back to the caller as the same kind of array that it passed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sycl_backend import Error

# These are DLPack's device types.
_DLPACK_CPU = 1
_DLPACK_ONEAPI = 14


@dataclass(frozen=True)
class CallerArray:
    """A caller's array, or a result that will be handed to the caller.

    Attributes:
        view: Its memory, as a NumPy array if that is host memory, and otherwise as a dpnp array.
        dtype: The name of its type. This may be bfloat16 where the view has int16.
        to_caller: Turns an array of the view's kind into one of the caller's kind.
        is_numpy: The caller passed a NumPy array, which is always copied.
    """

    view: Any
    dtype: str
    to_caller: Callable[[Any], Any]
    is_numpy: bool = False

    @property
    def queue(self) -> Any:
        """Its `dpctl` queue, or None if it is in host memory."""
        return getattr(self.view, "sycl_queue", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape)

    def to_numpy(self) -> np.ndarray:
        """Return its values in host memory. This copies them if they are on a device."""
        import ml_dtypes

        array = self.view.asnumpy() if self.queue else self.view
        return array.view(ml_dtypes.bfloat16) if self.dtype == "bfloat16" else array

    def new_result(self, shape: tuple[int, ...]) -> "CallerArray":
        """Return an uninitialized float32 array of the same kind, in the same kind of memory."""
        if not self.queue:
            return replace(self, view=np.empty(shape, np.float32), dtype="float32")
        import dpnp

        view = dpnp.empty(shape, dtype="f4", usm_type=self.view.usm_type, sycl_queue=self.queue)
        return replace(self, view=view, dtype="float32")

    def unwrap(self) -> Any:
        """Return it as the caller's kind of array."""
        return self.to_caller(self.view)


def is_dlpack_array(array: Any) -> bool:
    """Say whether `array` has DLPack and is not NumPy's."""
    return not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__")


def wrap_array(name: str, array: Any) -> CallerArray:
    """Wrap the argument `name`. This waits until the work that the caller has queued on `array` is complete."""
    if isinstance(array, np.ndarray):
        # A type of the other byte order has the same name, and must not pass for the native one.
        dtype = array.dtype.name if array.dtype.isnative else str(array.dtype)
        return CallerArray(array, dtype, np.asarray, is_numpy=True)
    if not is_dlpack_array(array):
        raise Error(f"{name} is a {type(array).__name__}, and must be a NumPy or dpnp array, or a DLPack tensor")
    try:
        wrapped = _wrap_torch(array) if type(array).__module__.startswith("torch") else _wrap_other(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name} cannot be read through DLPack: {error}") from None
    if wrapped.queue:
        wrapped.queue.wait()
    return wrapped


def _unchanged(array: Any) -> Any:
    return array


def _dlpack_view(array: Any) -> Any:
    device_type = int(array.__dlpack_device__()[0])
    if device_type == _DLPACK_CPU:
        return np.from_dlpack(array)
    if device_type != _DLPACK_ONEAPI:
        raise BufferError("it is neither in host memory nor on a SYCL device")
    import dpnp

    return dpnp.from_dlpack(array)


def _wrap_other(array: Any) -> CallerArray:
    is_dpnp = hasattr(array, "asnumpy") and hasattr(array, "sycl_queue")
    if is_dpnp:
        return CallerArray(array, array.dtype.name, _unchanged)
    view = _dlpack_view(array)
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    return CallerArray(view, view.dtype.name, namespace.from_dlpack if namespace else _unchanged)


def _wrap_torch(tensor: Any) -> CallerArray:
    torch = sys.modules["torch"]  # The caller has imported it. We do not depend on it.
    if tensor.requires_grad and torch.is_grad_enabled():
        raise BufferError("it wants a gradient, which is not computed; use torch.no_grad()")
    if tensor.device.type == "xpu":
        torch.xpu.current_stream(tensor.device).synchronize()
    plain = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        plain = plain.view(torch.int16)  # Neither NumPy nor dpnp takes bfloat16 through DLPack.
    return CallerArray(_dlpack_view(plain), str(tensor.dtype).removeprefix("torch."), torch.from_dlpack)

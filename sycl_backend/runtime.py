"""dpctl, imported after the CPU runtime is registered: the OpenCL loader reads its driver list only once."""

from sycl_backend.system import register_cpu_runtime

register_cpu_runtime()

import dpctl  # noqa: E402
import dpctl.memory  # noqa: E402
import dpctl.program  # noqa: E402

__all__ = ["dpctl"]

"""dpctl. Importing it starts the SYCL runtime, so this module is imported only where a device is needed."""

import dpctl
import dpctl.memory
import dpctl.program

__all__ = ["dpctl"]

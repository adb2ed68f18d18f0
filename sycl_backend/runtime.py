"""Imports dpctl, the Python binding of SYCL. That starts the runtime, so import this only where a device is needed."""

import dpctl
import dpctl.memory
import dpctl.program

__all__ = ["dpctl"]

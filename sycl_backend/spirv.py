"""Compiling a kernel to SPIR-V with the driver's `ocloc`, for a Level Zero context, which takes no source."""

import subprocess
import tempfile
from pathlib import Path
from shutil import which

from sycl_backend.errors import Error


def find_ocloc() -> str:
    if path := which("ocloc"):
        return path
    raise Error("kernels for Level Zero need Intel's ocloc on PATH (the intel-ocloc or intel-opencl-icd package)")


def compile_to_spirv(text: str, options: str, chip: str) -> bytes:
    """`chip` is as ocloc takes it: a name, or a PCI device id."""
    with tempfile.TemporaryDirectory(prefix="syclama-") as folder:
        Path(folder, "kernel.cl").write_text(text, encoding="utf-8")
        command = [find_ocloc(), "compile", "-file", "kernel.cl", "-spv_only", "-device", chip, "-options", options]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        for path in Path(folder).glob("*.spv") if not result.returncode else ():
            return path.read_bytes()
    lines = (result.stdout + result.stderr).splitlines() or ["it gave no reason"]
    raise Error(f"ocloc could not compile for {chip}: {next((s for s in lines if 'error' in s.lower()), lines[0])}")

"""Compiles OpenCL C to SPIR-V with ocloc, Intel's offline compiler. A Level Zero context takes no source code."""

import subprocess
import tempfile
from pathlib import Path
from shutil import which

from sycl_backend.errors import Error


def find_ocloc() -> str:
    """Return ocloc's path, or raise an error that says how to install it."""
    if path := which("ocloc"):
        return path
    raise Error("kernels for Level Zero need Intel's ocloc on PATH (the intel-ocloc or intel-opencl-icd package)")


def compile_to_spirv(text: str, options: str, chip: str) -> bytes:
    """Compile `text` for `chip`, which is a name that ocloc knows, or a PCI device id."""
    with tempfile.TemporaryDirectory(prefix="syclama-") as folder:
        Path(folder, "kernel.cl").write_text(text, encoding="utf-8")
        command = [find_ocloc(), "compile", "-file", "kernel.cl", "-spv_only", "-device", chip, "-options", options]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        outputs = list(Path(folder).glob("*.spv"))
        if result.returncode == 0 and outputs:
            return outputs[0].read_bytes()
    lines = (result.stdout + result.stderr).splitlines() or ["it gave no reason"]
    cause = next((line for line in lines if "error" in line.lower()), lines[0])
    raise Error(f"ocloc could not compile for {chip}: {cause}")

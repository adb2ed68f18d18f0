"""A check that the installed llama-cpp-python runs on this machine.

A bad build kills the process that uses it, so `check` runs this module as a program in another process.
"""

import importlib.util
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.speed import synthetic
from bench.speed.contexts import SpeedTest
from bench.speed.peer import PeerContext, PeerModel, PeerSetting
from sycl_backend import Error

_REBUILD_ADVICE = (
    'CXXFLAGS="-fno-tree-dse -fno-dse" pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python '
    "builds it for this machine, without gcc 12's faulty AMX code"
)


def check() -> None:
    """Raise an error with advice if llama-cpp-python is missing, or if it cannot run a small model."""
    if not importlib.util.find_spec("llama_cpp"):
        raise Error('--peer llama.cpp needs llama-cpp-python: pip install ".[peers]" in the clone')
    with tempfile.TemporaryDirectory(prefix="syclama-bench-") as folder:
        model = synthetic.build("synthetic:smollm2-135m:q4_0:1", Path(folder))
        result = subprocess.run([sys.executable, "-m", __name__, model], capture_output=True, errors="replace")
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        cause = signal.strsignal(-result.returncode) if result.returncode < 0 else last_line
        raise Error(f"llama.cpp does not run here ({cause}); {_REBUILD_ADVICE}")


def _run_prefill_and_decode(path: Path) -> None:
    model = PeerModel(path, full_attention=True, verbose=False)
    test = SpeedTest(n_prompt=64, n_gen=1, n_depth=0)
    setting = PeerSetting("f16", "f16", flash_attn=True)
    PeerContext(test, model, n_vocab=32, setting=setting, threads=1, n_batch=64, n_ubatch=64).time_once()


if __name__ == "__main__":
    _run_prefill_and_decode(Path(sys.argv[1]))

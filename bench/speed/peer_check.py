"""Whether the peer runs at all. A bad build kills its process, so it is tried in another one."""

import importlib.util
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.speed import synthetic
from bench.speed.contender import Test
from bench.speed.peer import Peer, PeerModel, PeerSetting
from sycl_backend import Error

_REBUILD = (
    'CXXFLAGS="-fno-tree-dse -fno-dse" pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python '
    "builds it for this machine, without gcc 12's faulty AMX code"
)


def check() -> None:
    if not importlib.util.find_spec("llama_cpp"):
        raise Error('--peer llama.cpp needs llama-cpp-python: pip install ".[peers]" in the clone')
    with tempfile.TemporaryDirectory(prefix="syclama-bench-") as folder:
        model = synthetic.build("synthetic:smollm2-135m:q4_0:1", Path(folder))
        trial = subprocess.run([sys.executable, "-m", __name__, model], capture_output=True, errors="replace")
    if status := trial.returncode:
        cause = signal.strsignal(-status) if status < 0 else trial.stderr.strip().rpartition("\n")[2]
        raise Error(f"llama.cpp does not run here ({cause}); {_REBUILD}")


if __name__ == "__main__":
    trial_model = PeerModel(Path(sys.argv[1]), rewinds=True, verbose=False)
    Peer(Test(64, 1, 0), trial_model, 32, PeerSetting("f16", "f16", True), 1, 64, 64).time_once()

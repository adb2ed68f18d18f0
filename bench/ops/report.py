"""One file for a bug report: the device, its driver, every result, and some speeds."""

import json
import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from bench.ops.attention import Attention
from bench.ops.case import Case
from bench.ops.weights import MulMat
from graphs.tuning import tuner_of
from sycl_backend import Device, Error

_PACKAGES = ("syclama", "dpctl", "onednn", "intel-opencl-rt", "numpy")


def speed_cases() -> list[Case]:
    """Each hot kernel once or twice, at the size of an 8B model."""
    cases: list[Case] = [MulMat(name, 14336, n, 4096) for name in ("q4_0", "q4_k", "q8_0") for n in (1, 512)]
    runs = ((1, "split"), (512, "tiled"), (512, "chunked"))
    return cases + [
        Attention(128, 128, 8, 4, 8192, nb, name, name, path) for name in ("f16", "q8_0") for nb, path in runs
    ]


def check_path(path: Path) -> None:
    """Fail before the tests, not after them."""
    if path.is_dir() or not path.parent.is_dir():
        raise Error(f"--report cannot write {path}: it must be a file in a folder that exists")


def write(path: Path, device: Device, results: Iterable[object], speeds: Iterable[object], finished: bool) -> None:
    facts, tuning_results = tuner_of(device).facts(), tuner_of(device).tuning_results()
    timings = {
        str(key): {variant: speed._asdict() for variant, speed in speeds.items()}
        for key, speeds in tuning_results.speeds.items()
    }
    fastest = {str(key): variant for key, variant in facts.tuning.fastest}
    choices = {"rejected": sorted(facts.tuning.rejected), "fastest": dict(sorted(fastest.items()))}
    report = {
        "device": asdict(facts.hardware) | choices | asdict(facts.overrides),
        "tuning": {"faults": tuning_results.faults, "timings": timings},
        "system": {"platform": platform.platform(), "python": platform.python_version()},
        "packages": {name: metadata.version(name) for name in _PACKAGES},
        "finished": finished,
        "speeds": list(speeds),
        "results": list(results),
    }
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

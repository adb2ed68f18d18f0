"""The JSON file that `--report` writes for a bug report: the device, its driver, every result and some speeds."""

import json
import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib import metadata
from itertools import product
from pathlib import Path

from bench.ops.attention import Attention
from bench.ops.case import Case
from bench.ops.weights import MulMat
from graphs.tuning import tuner_of
from sycl_backend import Device, Error

_PACKAGES = ("syclama", "dpctl", "onednn", "intel-opencl-rt", "numpy")


def speed_cases() -> list[Case]:
    """Return the cases that a report times. They cover the main kernels, at the sizes of an 8B model."""
    cases: list[Case] = []
    for name, n_tokens in product(("q4_0", "q4_k", "q8_0"), (1, 512)):
        cases.append(MulMat(name, 14336, n_tokens, 4096))
    for name, (n_queries, path) in product(("f16", "q8_0"), ((1, "split"), (512, "tiled"), (512, "chunked"))):
        cases.append(Attention(128, 128, 8, 4, 8192, n_queries, name, name, path))
    return cases


def check_path(path: Path) -> None:
    """Refuse a path that cannot be a file. Call this before the tests, so that their results are not lost."""
    if path.is_dir() or not path.parent.is_dir():
        raise Error(f"--report cannot write {path}: it must be a file in a folder that exists")


def write(path: Path, device: Device, results: Iterable[object], speeds: Iterable[object], finished: bool) -> None:
    """Write the report. `results` and `speeds` are JSON records, and `finished` is false if the run ended early."""
    tuner = tuner_of(device)
    facts = tuner.facts()
    tuning_results = tuner.tuning_results()
    timings = {
        str(key): {variant: speed._asdict() for variant, speed in by_variant.items()}
        for key, by_variant in tuning_results.speeds.items()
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

"""Dry runs: Intel's GPU driver presents a card that is not there, compiles for it, and executes nothing."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bench.driver import find_driver
from sycl_backend import Error

ROOT = Path(__file__).resolve().parents[2]
# The driver's name for each chip, and its slices x sub-slices x vector engines.
CHIPS = {
    "a770": ("acm-g10", "8x4x16"),
    "b580": ("bmg-g21", "5x4x8"),
    "b70": ("bmg-g31", "8x4x8"),
    "lunar-lake": ("lnl-m", "2x4x8"),
    "panther-lake": ("ptl-h", "2x6x8"),
    "meteor-lake": ("mtl-h", "2x4x16"),
    "two-b580": ("bmg-g21", "5x4x8"),
    "a770-debian-12": ("dg2", "8x4x16"),
}
_SYSTEM_DRIVER = Path("/etc/OpenCL/vendors/intel.icd")
_CALL = """
import importlib, json, pathlib, sys
module, name, arguments, out = sys.argv[1:]
pathlib.Path(out).write_text(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
"""


def _without(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(what))


def dry_run_command(card):
    """The command that starts Python, and its environment."""
    family, engines = CHIPS[card]
    settings = {"NEOReadDebugKeys": "1", "ProductFamilyOverride": family, "HardwareInfoOverride": engines}
    settings |= {"AUBDumpCaptureFileName": os.devnull, "SYCLAMA_TUNE": "off", "PYTHONPATH": str(ROOT)}
    environment = {name: value for name, value in os.environ.items() if name != "SYCLAMA_KERNELS"} | settings
    # Receiver 5 discards the commands, and 1 writes them to the capture file. 2 and 4 would call a simulator.
    if card == "a770-debian-12":
        if not _SYSTEM_DRIVER.exists():
            _without("the intel-opencl-icd package is not installed")
        # Without a revision it presents the chip's first stepping, whose work-groups are half as large as a card's.
        environment |= {"SetCommandStreamReceiver": "1", "ForceDeviceId": "56a0", "OverrideRevision": "8"}
        return [sys.executable], environment
    try:
        driver = find_driver()
    except Error as error:
        _without(error)
    environment |= {"OCL_ICD_VENDORS": str(driver.vendors), "SetCommandStreamReceiver": "5", "UseAubStream": "0"}
    environment |= {"EnableTimestampWaitForQueues": "0", "EnableTimestampWaitForEvents": "0"}
    environment |= {"CreateMultipleRootDevices": "2"} if card == "two-b580" else {}
    return [*driver.loader_command(Path(sys.prefix, "lib")), sys.executable], environment


def dry_python(card, *arguments, **variables):
    """The finished process of `python ARGUMENTS`, which must succeed."""
    python, environment = dry_run_command(card)
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [*python, *map(str, arguments)], environment | variables
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, f"exit {result.returncode}: {result.stderr[-3000:]}"
    return result


def dry_call(card, function, *arguments, **variables):
    """What a module's `function` returns on `card`, and the process's standard output. Values travel as JSON."""
    module = ".".join(Path(inspect.getfile(function)).relative_to(ROOT).with_suffix("").parts)
    with tempfile.NamedTemporaryFile("r") as out:
        given = json.dumps(arguments, default=str)
        printed = dry_python(card, "-c", _CALL, module, function.__name__, given, out.name, **variables).stdout
        return json.load(out), printed

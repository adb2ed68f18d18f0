"""Dry runs, in which Intel's GPU driver simulates a card. It compiles and checks launches, but executes nothing.

The driver reads its debug settings from the environment when it loads, so each dry run is a new process.
"""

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
# Each card has the driver's name for its chip, and its slices x sub-slices x vector engines.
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
# This program calls a function by name, and writes its result to a file as JSON.
_CALL = """
import importlib, json, pathlib, sys
module, name, arguments, out = sys.argv[1:]
pathlib.Path(out).write_text(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
"""


def _skip_or_fail(reason):
    """Skip the test because a driver is missing. In CI, where the drivers must be present, fail it."""
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    stop(str(reason))


def require_driver():
    """Return Intel's current driver, or skip the test if it has not been unpacked."""
    try:
        return find_driver()
    except Error as error:
        _skip_or_fail(error)


def dry_run_command(card):
    """Return the command and the environment that start Python with a simulated card."""
    chip, engines = CHIPS[card]
    environment = {name: value for name, value in os.environ.items() if name != "SYCLAMA_KERNELS"}
    environment |= {
        "NEOReadDebugKeys": "1",
        "ProductFamilyOverride": chip,
        "HardwareInfoOverride": engines,
        "AUBDumpCaptureFileName": os.devnull,
        "SYCLAMA_TUNE": "off",
        "PYTHONPATH": str(ROOT),
    }
    # Command stream receiver 5 discards the commands, and 1 writes them to the capture file. Receivers 2 and 4 would
    # connect to a simulator.
    if card == "a770-debian-12":
        if not _SYSTEM_DRIVER.exists():
            _skip_or_fail("the intel-opencl-icd package is not installed")
        # Without a revision, the driver takes the chip's first stepping, whose work-groups are half the real size.
        environment |= {"SetCommandStreamReceiver": "1", "ForceDeviceId": "56a0", "OverrideRevision": "8"}
        return [sys.executable], environment

    driver = require_driver()
    environment |= {
        "OCL_ICD_VENDORS": str(driver.vendors),
        "SetCommandStreamReceiver": "5",
        "UseAubStream": "0",
        "EnableTimestampWaitForQueues": "0",
        "EnableTimestampWaitForEvents": "0",
    }
    if card == "two-b580":
        environment["CreateMultipleRootDevices"] = "2"
    return [*driver.loader_command(Path(sys.prefix, "lib")), sys.executable], environment


def dry_python(card, *arguments, **variables):
    """Run `python ARGUMENTS` with a simulated card and extra environment `variables`. It must succeed."""
    python, environment = dry_run_command(card)
    command = [*python, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command, cwd=folder, env=environment | variables, capture_output=True, text=True, timeout=1800
        )
    assert result.returncode == 0, f"exit {result.returncode}: {result.stderr[-3000:]}"
    return result


def dry_call(card, function, *arguments, **variables):
    """Call a module-level function with a simulated card. Return its result and the process's standard output.

    The arguments and the result are passed as JSON.
    """
    module = ".".join(Path(inspect.getfile(function)).relative_to(ROOT).with_suffix("").parts)
    encoded_arguments = json.dumps(arguments, default=str)
    with tempfile.NamedTemporaryFile("r") as out:
        process = dry_python(card, "-c", _CALL, module, function.__name__, encoded_arguments, out.name, **variables)
        return json.load(out), process.stdout

"""The syclama-test-ops command."""

import argparse
import csv
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import host_os
from bench.budget import report as budget
from bench.ops import perf, report, suite
from bench.ops.case import Case
from bench.ops.guards import GuardedDevice
from bench.ops.peers import PEERS, import_peer
from bench.ops.suite import Result
from sycl_backend import Error, default_backend, open_device
from sycl_backend.generations import CARDS
from syclama.cli.console import Parser, bounded, guarded, say

_FIELDS = ("backend_name", "op_name", "op_params", "test_mode", "supported", "passed", "error_message", "note")
_FIGURES = ("time_us", "n_runs", "flops", "bandwidth_gb_s", "fma_share", "memory_share", "peer_time_us", "peer_ratio")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="syclama-test-ops", description="Check and time every device operation.")
    add = parser.add_argument
    add(
        "mode",
        nargs="?",
        choices=("test", "perf", "support", "budget"),
        default="test",
        help="compare with float64 (default), time, list what is supported, or count hot kernels' instructions",
    )
    add(
        "-o",
        dest="ops",
        type=lambda text: text.upper().split(","),
        default=[],
        metavar="OP,...",
        help="only these operations",
    )
    add("-b", dest="device", metavar="DEVICE", help="SYCL0, SYCL1, ..., cpu or gpu (default: the best)")
    add("-p", dest="pattern", type=_pattern, default="", metavar="REGEX", help="only cases whose parameters match")
    add("--for", dest="card", type=str.lower, choices=CARDS, help="in budget, the card to compile for")
    add("--output", type=str.lower, choices=("console", "csv", "json"), default="console")
    add(
        "--peer", type=str.lower, choices=PEERS, help="in perf, also time PyTorch's attention, or its Intel extension's"
    )
    add(
        "-r",
        dest="repetitions",
        type=bounded(int, 1),
        default=3,
        metavar="N",
        help="in perf, the fewest timed runs (default: 3)",
    )
    add(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write the device, driver, results and speeds, for a bug report",
    )
    arguments = parser.parse_args(argv)
    if arguments.report and arguments.mode not in ("test", "perf"):
        parser.error("--report is for the test and perf modes")
    if arguments.peer and arguments.mode != "perf":
        parser.error("--peer is for the perf mode")
    if (arguments.mode == "budget") != bool(arguments.card):
        parser.error("the budget mode needs --for CARD, and no other mode takes it")
    if arguments.mode == "budget" and (arguments.ops or arguments.device):
        parser.error("the budget mode takes no -o or -b; choose its rows with -p")
    return arguments


def _cases(arguments: argparse.Namespace) -> list[Case]:
    cases = suite.perf_cases() if arguments.mode == "perf" else suite.test_cases()
    known = dict.fromkeys(case.OP for case in cases)
    for op in arguments.ops:
        if op not in known:
            raise Error(f"{arguments.mode} has no operation {op}; it has {', '.join(known)}")
    if not (cases := suite.chosen(cases, arguments.ops, arguments.pattern)):
        raise Error(f"no case matches {arguments.pattern.pattern!r}; 'syclama-test-ops support' lists them")
    return cases


def _runner(arguments: argparse.Namespace) -> Callable[[Case], Result]:
    if arguments.mode == "perf":
        plain = open_device(arguments.device)
        if arguments.peer:
            import_peer(arguments.peer, plain)
        return lambda case: perf.measure(case, plain, arguments.repetitions, arguments.peer)
    found = default_backend().select(arguments.device)
    device = default_backend().create_device(found.handle, found.facts, GuardedDevice)
    if arguments.mode == "test":
        return lambda case: suite.check(case, device)

    def ask(case: Case) -> Result:
        reason = case.why_unsupported(device)
        return Result(case, reason is None, False, reason or "")

    return ask


def _line(result: Result, mode: str) -> str:
    if not result.supported:
        return f"  {result.case}: not supported"
    if mode != "test":
        return f"  {result.case}: {result.message or 'supported'}"
    return f"  {result.case}: {'OK' if result.passed else 'FAIL'} ({result.message})"


def _record(result: Result, label: str, mode: str) -> dict[str, object]:
    messages = ("", result.message) if result.passed else (result.message, "")
    values = label, result.case.OP, result.case.params, mode, int(result.supported), int(result.passed), *messages
    return {**dict(zip(_FIELDS, values, strict=True)), **result.figures}


def _run(arguments: argparse.Namespace, results: list[Result]) -> int:
    cases, found, mode = _cases(arguments), default_backend().select(arguments.device), arguments.mode
    run = _runner(arguments)
    tell: Callable[[str], None] = print if arguments.output == "console" else say
    tell(f"{found.label}: {found.facts.hardware.describe()}, driver {found.facts.hardware.driver}")
    table = csv.DictWriter(sys.stdout, _FIELDS + _FIGURES * (mode == "perf"), lineterminator="\n")
    if arguments.output == "csv":
        table.writeheader()
    for case in cases:
        results.append(run(case))
        if arguments.output == "console":
            print(_line(results[-1], mode), flush=True)
        elif arguments.output == "csv":
            table.writerow(_record(results[-1], found.label, mode))
    if arguments.output == "json":
        print(json.dumps([_record(result, found.label, mode) for result in results], indent=1))

    supported = [result for result in results if result.supported]
    if mode != "test":
        tell(f"{len(supported)}/{len(results)} cases supported")
        return int(mode == "perf" and not all(result.passed for result in supported))
    failed = [result.case for result in supported if not result.passed]
    for case in failed:
        exactly = f"^{case.params.replace('+', '[+]')}$"
        tell(f"failed, to run it alone: syclama-test-ops -b {found.label} -o {case.OP} -p {host_os.quoted(exactly)}")
    tell(f"{len(results) - len(supported)} not supported\n{len(supported) - len(failed)}/{len(supported)} tests passed")
    return 1 if failed else 0


def _run_and_report(arguments: argparse.Namespace) -> int:
    """A run that is stopped, or that loses its device, still leaves what it found."""
    report.check_path(arguments.report)
    found, results, speeds, finished = default_backend().select(arguments.device), list[Result](), list[Result](), False
    device = open_device(arguments.device)
    try:
        status = _run(arguments, results)
        cases = suite.chosen(report.speed_cases(), arguments.ops, re.compile("")) if arguments.mode == "test" else []
        for number, case in enumerate(cases, 1):
            say(f"speed {number} of {len(cases)} for the report")
            speeds.append(perf.measure(case, device, arguments.repetitions, peer=None))
        finished = True
        return status
    finally:
        if results:
            checked = [_record(result, found.label, arguments.mode) for result in results]
            timed = [_record(result, found.label, "perf") for result in speeds]
            report.write(arguments.report, device, checked, timed, finished)
            say(f"wrote {arguments.report}")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if arguments.mode == "budget":
        return guarded(lambda: budget.run(arguments.card, arguments.pattern, arguments.output))
    return guarded(lambda: _run_and_report(arguments) if arguments.report else _run(arguments, []))

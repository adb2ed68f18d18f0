"""The flags of `syclama-test-ops budget`, and the choice among its reports."""

import argparse
from pathlib import Path

from bench.budget import model_report, report, targets
from sycl_backend.generations import CARDS
from syclama.cli.console import bounded
from syclama.options import LONGEST_CONTEXT, MAX_BATCH
from syclama.runtime.streaming.crossing import ASSUMED_LINK_BYTES_PER_SECOND

_MODEL_FLAGS = {
    "n_ctx": "-c",
    "fit": "--fit",
    "link": "--link",
    "type_k": "-ctk",
    "type_v": "-ctv",
    "n_ubatch": "-ub",
    "n_parallel": "-np",
    "int8_prefill": "--int8-prefill",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("budget").add_argument
    add("--for", dest="card", type=str.lower, choices=CARDS, help="the card to compile for")
    add("--dump", type=Path, metavar="FOLDER", help="write the assembly of each row or kernel to this folder")
    add("--targets", action="store_true", help=f"print the speed targets beside their figures, for {targets.CARD}")
    add("-m", dest="model", metavar="MODEL", help="add up a whole model: a GGUF file, or synthetic:NAME[:TYPE]")
    depth = bounded(int, 1, LONGEST_CONTEXT)
    add("-d", dest="depth", type=depth, default=4096, metavar="N", help="the prompt's tokens (default: 4096)")
    batch = bounded(int, 1, MAX_BATCH)
    add("-n", dest="n_tokens", type=batch, default=1, metavar="N", help="a sequence's tokens in a step (default: 1)")
    add("-np", dest="n_parallel", type=bounded(int, 1, 256), metavar="N", help="the sequences in a step (default: 1)")
    add("-c", dest="n_ctx", type=depth, metavar="N", help="the context to leave room for (default: what -d needs)")
    about = "on streams what the card has no room for, as syclama run does; off costs it as if it fitted (default: on)"
    add("--fit", type=str.lower, choices=("on", "off"), help=about)
    about = f"the speed of the link to the host (default: {ASSUMED_LINK_BYTES_PER_SECOND / 1e9:g})"
    add("--link", type=bounded(float, 0.1, 1000), metavar="GB/s", help=about)
    add("-ctk", dest="type_k", metavar="TYPE", help="the cache type of K, as for syclama run")
    add("-ctv", dest="type_v", metavar="TYPE", help="the cache type of V, as for syclama run")
    add("-ub", dest="n_ubatch", type=batch, metavar="N", help="the tokens in a batch, as for syclama run")
    add("--int8-prefill", metavar="MODE", help="auto, on or off, as for syclama run")


def check_arguments(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    is_budget = arguments.mode == "budget"
    if is_budget != bool(arguments.card):
        parser.error("the budget mode needs --for CARD, and no other mode takes it")
    if is_budget and (arguments.ops or arguments.device):
        parser.error("the budget mode takes no -o or -b; choose its rows with -p")
    if not is_budget and (arguments.model or arguments.dump or arguments.targets):
        parser.error("-m, --dump and --targets are for the budget mode")
    has_other_choices = arguments.model or arguments.dump or arguments.output != "console"
    if arguments.targets and (arguments.card != targets.CARD or has_other_choices):
        parser.error(f"--targets goes with --for {targets.CARD}, and with no other flag but -p")
    for name, flag in _MODEL_FLAGS.items():
        if getattr(arguments, name) and not arguments.model:
            parser.error(f"{flag} is for the budget of a whole model; name one with -m")
    if arguments.model and arguments.output == "csv":
        parser.error("the budget of a whole model has no CSV form; use --output json")


def run(arguments: argparse.Namespace) -> int:
    if arguments.targets:
        return targets.run(arguments.pattern)
    if arguments.model:
        return model_report.run(arguments)
    return report.run(arguments.card, arguments.pattern, arguments.output, arguments.dump)

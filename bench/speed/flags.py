"""The flags of syclama-bench, which are llama-bench's with a few additions.

Most flags are axes. An axis takes a list and may be repeated, and the benchmark measures every combination of values.
"""

import argparse
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from bench.speed import output, synthetic
from bench.speed.peers.registry import PEERS
from dequant import CACHE_FORMATS
from graphs.attention import MODES
from syclama.cli import llama_cpp_flags
from syclama.cli.console import Parser, bounded
from syclama.cli.flags import add_options, add_source_arguments
from syclama.files import repository_name
from syclama.options import DEFAULT_KV_EXACT, INT8_PREFILL_MODES

_LONGEST_RANGE = 1000
_RANGE = re.compile(r"(?P<first>-?\d{1,10})(?:-(?P<last>\d{1,10})(?:(?P<operator>[+*])(?P<step>\d{1,10}))?)?")
_FLASH_ATTN_SYNONYMS = {"1": "on", "true": "on", "0": "off", "false": "off", "-1": "auto"}
# An axis has these values if its flag is not given. None leaves the choice to syclama.
DEFAULTS: dict[str, list[Any]] = {
    "n_depth": [0],
    "batch_size": [4096],
    "ubatch_size": [None],
    "cache_type_k": ["f16"],
    "cache_type_v": ["f16"],
    "kv_exact": [None],
    "attn": ["auto"],
    "int8_prefill": ["auto"],
    "flash_attn": ["auto"],
    "threads": [None],
    "device": [None],
    "n_gpu_layers": [-1],
    "override_tensor": [""],
    "n_prompt": [512],
    "n_gen": [128],
}


def _numbers(lowest: int) -> Callable[[str], list[int]]:
    """Return a parser for a comma-separated list of `first`, `first-last`, `first-last+step` or `first-last*factor`."""

    def parse(text: str) -> list[int]:
        values: list[int] = []
        for part in text.split(","):
            match = _RANGE.fullmatch(part.strip())
            if not match:
                examples = "0-8192+2048 or 512-8192*2"
                raise argparse.ArgumentTypeError(f"{part!r} is not a number or a range such as {examples}")
            value = int(match["first"])
            last = int(match["last"] or value)
            step = int(match["step"] or 1)
            if not lowest <= value <= last:
                raise argparse.ArgumentTypeError(f"{part!r} must start at {lowest} or more, and must not descend")
            while value <= last:
                values.append(value)
                following = value * step if match["operator"] == "*" else value + step
                if following <= value or len(values) > _LONGEST_RANGE:
                    raise argparse.ArgumentTypeError(f"{part!r} does not end within {_LONGEST_RANGE} values")
                value = following
        return values

    return parse


def _words(choices: Collection[str], synonyms: dict[str, str] | None = None) -> Callable[[str], list[str]]:
    """Return a parser for a comma-separated list of `choices`, in upper or lower case."""

    def parse(text: str) -> list[str]:
        words = [(synonyms or {}).get(word, word) for word in map(str.strip, text.lower().split(","))]
        if unknown := [word for word in words if word not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return words

    return parse


def _names(text: str) -> list[str]:
    return text.split(",")


def _override_groups(text: str) -> list[str]:
    """Parse the value of -ot. Commas separate values of the axis, except in a pattern's `{1,2}`."""
    return re.split(r",(?!\d*\})", text)


def _pair(text: str) -> list[tuple[int, ...]]:
    """Parse the value of -pg. Its two numbers are one value of the axis."""
    values = _numbers(0)(text)
    if len(values) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers, such as 512,128")
    return [tuple(values)]


def _add_axes(parser: Parser) -> None:
    axes = parser.add_argument_group(
        "axes", "Every combination runs. Give lists (a,b), or ranges (0-8192+2048, 512-8192*2)."
    )

    def axis(*flags: str, type: Callable[[str], list[Any]], metavar: str, help: str) -> None:
        action = axes.add_argument(*flags, type=type, action="extend", metavar=metavar, help=help)
        (default,) = DEFAULTS.get(action.dest, [None])
        if default:
            action.help = f"{help} (default: {default})"

    axis("-m", "--model", type=_names, metavar="FILE", help=f"a GGUF file, a repository, or {synthetic.USAGE}")
    axis("-hf", "-hfr", "--hf-repo", type=_names, metavar="OWNER/MODEL[:QUANT]", help="a Hugging Face repository")
    axis("-p", "--n-prompt", type=_numbers(0), metavar="N", help="prompt tokens; 0 for no such test")
    axis("-n", "--n-gen", type=_numbers(0), metavar="N", help="generated tokens; 0 for no such test")
    axis("-pg", type=_pair, metavar="PP,TG", help="a prompt and then generation, as one test")
    axis("-d", "--n-depth", type=_numbers(0), metavar="N", help="tokens in the cache beforehand")
    axis("-b", "--batch-size", type=_numbers(1), metavar="N", help="an upper limit for -ub")
    axis("-ub", "--ubatch-size", type=_numbers(1), metavar="N", help="tokens in a forward pass")
    axis("-ctk", "--cache-type-k", type=_words(CACHE_FORMATS), metavar="TYPE", help="K's cache type")
    axis("-ctv", "--cache-type-v", type=_words(CACHE_FORMATS), metavar="TYPE", help="V's cache type")
    axis(
        "-ct",
        "--cache-type",
        type=_words(CACHE_FORMATS),
        metavar="TYPE",
        help="both at once, in place of -ctk and -ctv",
    )
    axis(
        "--kv-exact",
        type=_numbers(0),
        metavar="N",
        help=f"last positions of a quantized cache that stay in FP16 (default: {DEFAULT_KV_EXACT})",
    )
    axis("--attn", type=_words(MODES), metavar="PATH", help=", ".join(MODES))
    axis("--int8-prefill", type=_words(INT8_PREFILL_MODES), metavar="auto|on|off", help="prefill in 8-bit integers")
    axis(
        "-fa",
        "--flash-attn",
        type=_words(("on", "off", "auto"), _FLASH_ATTN_SYNONYMS),
        metavar="on|off|auto",
        help="accepted: every path is flash attention",
    )
    axis("-t", "--threads", type=_numbers(1), metavar="N", help="threads on a CPU (default: all)")
    axis("-dev", "--device", type=_names, metavar="DEVICE", help="SYCL0, SYCL1, ..., cpu or gpu (default: the best)")
    axis(
        "-ngl", "--n-gpu-layers", type=_numbers(-1), metavar="N", help="layers on the device; the others run on the CPU"
    )
    axis(
        "-ot", "--override-tensor", type=_override_groups, metavar="PATTERN=CPU;...", help="tensors to keep on the CPU"
    )


def _add_other_flags(parser: Parser) -> None:
    add = parser.add_argument
    add_options(add, ("tensor_split", "main_gpu"))
    add_options(add, ("split_mode", "ranks", "cpu_moe", "n_cpu_moe", "n_cpu_ffn", "load_mode"))
    parser.set_defaults(split_mode=None, ranks=None, cpu_moe=False, n_cpu_moe=0, n_cpu_ffn=0)
    add_options(add, ["op_offload_min_batch"])
    about = "with 1, large batches stream no weights to the card (default: 0)"
    add("-nopo", "--no-op-offload", type=bounded(int, 0, 1), default=0, metavar="0|1", help=about)
    about = "keep in host memory what the card has no room for, and leave this many MiB free (default: off)"
    add("-fitt", "--fit-target", type=bounded(int, 0, 1 << 30), metavar="MiB", help=about)
    add_options(add, ["moe_cache_mib"])
    add_source_arguments(add)
    add("--attn-workspace", type=bounded(float, 0), default=256, metavar="MiB", help="(default: 256)")
    add("--no-kv-rotate", action="store_true", help="quantize K and V without the Hadamard rotation")
    add("-r", "--repetitions", type=bounded(int, 1), default=5, metavar="N", help="(default: 5)")
    add("-o", "--output", type=str.lower, choices=output.FORMATS, default="md", help="the format of standard output")
    add("-oe", "--output-err", type=str.lower, choices=output.FORMATS, help="a format to write to standard error too")
    add("--delay", type=bounded(float, 0, 3600), default=0, metavar="SECONDS", help="a pause before each test")
    add("--no-warmup", action="store_true", help="skip the untimed first run")
    add("--progress", action="store_true", help="say on standard error what is running")
    add("-v", "--verbose", action="store_true", help="print each attention plan, and let the peers log")
    add(
        "--peer",
        type=_words(PEERS),
        action="extend",
        metavar="NAME,...",
        help=f"also run these on the CPU, in turns with syclama: {', '.join(PEERS)}",
    )
    add(
        "--openvino-model",
        type=_names,
        action="extend",
        metavar="PATH,...",
        help="what OpenVINO runs in place of the model's file: folders from its exporter, or GGUF files",
    )
    add("--profile", action="store_true", help="print device time by operation, and host time between launches")
    add("--plot", type=Path, metavar="FILE", help="draw speed against depth, as .png, .svg or .pdf")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse and check a command line. Each axis that has an entry in `DEFAULTS` becomes a list of distinct values."""
    parser = Parser(prog="syclama-bench", description="Measure prefill and decode speed, as llama-bench does.")
    _add_axes(parser)
    _add_other_flags(parser)
    arguments = llama_cpp_flags.parse(parser, "bench", sys.argv[1:] if argv is None else argv)
    if arguments.hf_repo:
        arguments.hf_repo = [repository_name(name, arguments.hf_file) for name in arguments.hf_repo]
    if not arguments.model and not arguments.hf_repo:
        parser.error("give a model with -m or -hf, such as -m synthetic:llama-3.1-8b")
    if arguments.cache_type and (arguments.cache_type_k or arguments.cache_type_v):
        parser.error("-ct sets both cache types, so it cannot stand beside -ctk or -ctv")
    arguments.peer = list(dict.fromkeys(arguments.peer or []))
    if arguments.openvino_model:
        n_models = len(arguments.model or []) + len(arguments.hf_repo or [])
        if "openvino" not in arguments.peer or n_models > 1:
            parser.error("--openvino-model needs --peer openvino, and one model in -m or -hf")

    splits_model = arguments.split_mode in ("tensor", "context")
    splits_layers = arguments.split_mode == "layer" or hasattr(arguments, "tensor_split")
    if (splits_model or splits_layers) and arguments.device:
        # These devices work together, so they are one value of the axis.
        arguments.device = [",".join(arguments.device)]
    for name, default in DEFAULTS.items():
        values = getattr(arguments, name) or default
        setattr(arguments, name, list(dict.fromkeys(values)))

    device_axes = (arguments.device, arguments.threads, arguments.n_gpu_layers, arguments.override_tensor)
    if (arguments.ranks or splits_model) and any(len(values) > 1 for values in device_axes):
        parser.error("with several ranks, -dev, -t, -ngl and -ot take one setting each")
    if not any([*arguments.n_prompt, *arguments.n_gen, *map(sum, arguments.pg or [])]):
        parser.error("there is nothing to measure: -p and -n are both 0")
    return arguments

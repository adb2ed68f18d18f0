"""The flags that commands share, named as in llama.cpp, and what they open."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dequant import CACHE_FORMATS
from gguf_io import GGUFFile
from graphs.attention import MODES
from sycl_backend import Error, format_bytes
from syclama.cli import placing
from syclama.cli.console import bounded, progress
from syclama.files import open_model_file
from syclama.placement import Devices, Placement
from syclama.runtime.fit import layout_for
from syclama.runtime.layout import MAX_BATCH, Layout, Settings
from syclama.runtime.network import Network

MAX_TEXT_BYTES = 16 << 20
MAX_SLOTS = 256
DEFAULT_CONTEXT = 4096


def add_model_arguments(parser: argparse.ArgumentParser, context_default: str) -> None:
    source = parser.add_argument_group("model").add_mutually_exclusive_group(required=True)
    source.add_argument("-m", "--model", metavar="FILE", help="a GGUF file, or a Hugging Face repository")
    source.add_argument(
        "-hf", "-hfr", "--hf-repo", metavar="OWNER/MODEL[:QUANT]", help="a Hugging Face repository, fetched once"
    )

    add = parser.add_argument_group("context").add_argument
    add(
        "-c",
        "--ctx-size",
        type=bounded(int, 0),
        metavar="N",
        help=f"tokens; 0 is the training length (default: {context_default})",
    )
    for side in "kv":
        about = f"the cache type of {side.upper()}: {', '.join(CACHE_FORMATS)} (default: f16)"
        add(
            f"-ct{side}",
            f"--cache-type-{side}",
            type=str.lower,
            choices=CACHE_FORMATS,
            default="f16",
            metavar="TYPE",
            help=about,
        )
    add("--no-kv-rotate", action="store_true", help="quantize K and V without the Hadamard rotation")
    add(
        "-ub",
        "--ubatch-size",
        type=bounded(int, 1, MAX_BATCH),
        default=512,
        metavar="N",
        help="tokens in a forward pass (default: 512)",
    )
    add("-b", "--batch-size", type=bounded(int, 1), default=MAX_BATCH, metavar="N", help="an upper limit for -ub")
    add("--attn", type=str.lower, choices=MODES, default="auto", help="the attention path (default: auto)")
    add(
        "--attn-workspace",
        type=bounded(float, 0),
        default=256,
        metavar="MiB",
        help="the most that attention may use (default: 256)",
    )

    add = parser.add_argument_group("device").add_argument
    add("-dev", "--device", help="SYCL0, SYCL1, ..., cpu or gpu, or several with -sm (default: the best)")
    add(
        "-t", "--threads", type=bounded(int, -1), metavar="N", help="threads of the CPU device's kernels (default: all)"
    )
    add(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        type=_layers,
        metavar="N",
        help="the last N layers run on the device, and the others on the CPU (default: all)",
    )
    placing.add_split_arguments(add)
    add(
        "-fa",
        "--flash-attn",
        type=str.lower,
        nargs="?",
        choices=("on", "auto", "1"),
        help="accepted: every path is flash attention",
    )


def add_explain(add: Callable[..., object]) -> None:
    add("--explain", action="store_true", help="print the kernels and attention paths that ran, and why")


def _layers(text: str) -> float:
    return -1 if text.lower() in ("all", "auto") else bounded(int, -2)(text)


def add_slots(add: Callable[..., object], default: int, about: str) -> None:
    add("-np", "--parallel", type=bounded(int, 1, MAX_SLOTS), default=default, metavar="N", help=about)


def open_named(model: str, repository: str | None) -> GGUFFile:
    with progress() as report:
        return open_model_file(model if repository is None else repository, repository is not None, report)


def open_file(arguments: argparse.Namespace) -> GGUFFile:
    return open_named(arguments.model, arguments.hf_repo)


def read_placement(arguments: argparse.Namespace) -> Placement:
    return placing.placement(arguments, arguments.device, arguments.threads, arguments.gpu_layers)


def open_network(arguments: argparse.Namespace) -> tuple[Network, Devices]:
    """The model and devices that the flags name. No weight is read yet."""
    devices = Devices(read_placement(arguments))
    return devices.describe(open_file(arguments)), devices


def read_settings(arguments: argparse.Namespace, network: Network, default_n_ctx: int) -> Settings:
    n_ctx = default_n_ctx if arguments.ctx_size is None else arguments.ctx_size or network.n_ctx_train
    types, n_ubatch = (arguments.cache_type_k, arguments.cache_type_v), min(arguments.ubatch_size, arguments.batch_size)
    rest = n_ubatch, arguments.attn, arguments.attn_workspace, not arguments.no_kv_rotate
    return replace(Settings.parse(n_ctx, types[0], types[1], *rest), n_slots=getattr(arguments, "parallel", 0))


def plan_context(arguments: argparse.Namespace, network: Network, devices: Devices, default_n_ctx: int) -> Layout:
    with progress() as report:
        return layout_for(devices.device, network, read_settings(arguments, network, default_n_ctx), report)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise Error(f"{path} is longer than the limit of {format_bytes(MAX_TEXT_BYTES)}")
    if "\0" in text:
        raise Error(f"{path} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
    return text

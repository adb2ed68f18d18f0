"""The flags that say which devices a model runs on."""

import argparse
import re
from collections.abc import Callable

from sycl_backend import Error
from syclama.cli.console import bounded
from syclama.placement import MAX_RANKS, Placement
from syclama.ranks.launch import mpi_size

_ALL_LAYERS = 1 << 30


def add_split_arguments(add: Callable[..., object]) -> None:
    about = "divide among ranks the heads and feed-forward columns, or the cache's positions"
    add("-sm", "--split-mode", type=str.lower, choices=("none", "tensor", "context"), help=about)
    add("--ranks", type=bounded(int, 1, MAX_RANKS), metavar="N", help="start this many ranks on one device")
    moe = {"dest": "n_cpu_moe", "default": 0}
    add("-cmoe", "--cpu-moe", action="store_const", const=_ALL_LAYERS, help="keep the experts on the CPU", **moe)
    add("-ncmoe", "--n-cpu-moe", type=bounded(int, 0), metavar="N", help="those of the first N layers", **moe)


def placement(arguments: argparse.Namespace, device: str | None, threads: int | None, layers: int | None) -> Placement:
    devices = () if device is None else tuple(re.split("[,/]", device))
    split = arguments.split_mode or ("tensor" if arguments.ranks else "none")
    n_ranks = arguments.ranks or max(len(devices), 1)
    if len(devices) > 1 and n_ranks != len(devices):
        raise Error(f"--ranks {n_ranks} does not suit the {len(devices)} devices of -dev")
    if n_ranks > 1 and split == "none":
        raise Error(f"{n_ranks} devices or ranks need -sm tensor or -sm context")
    if split != "none" and n_ranks == 1 and not arguments.ranks and mpi_size() == 1:
        raise Error(f"-sm {split} needs several ranks: name devices with -dev A,B, or use --ranks N or mpiexec")
    return Placement(devices, threads, split, n_ranks, layers, arguments.n_cpu_moe)  # type: ignore[arg-type]

"""The options that say on which devices a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import OneOf, Range
from syclama.options.tensor_overrides import tensor_overrides

MAX_RANKS = 64


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(Options):
    """Which devices run the model, and how it is divided among them."""

    # It is a name, a list of names with commas between them, or an open `Device`.
    device: Any = option(
        None,
        label="the device",
        check=checks.anything,
        flags="-dev --device",
        help="SYCL0, SYCL1, ..., cpu or gpu, or several with commas between them (default: the best)",
    )
    threads: int | None = option(
        None,
        label="the number of threads",
        check=Range(int, -1),
        flags="-t --threads",
        help="threads of the CPU device's kernels (default: its cores)",
    )
    fit: bool = option(
        True,
        label="fit",
        check=checks.on_or_off,
        flags="-fit --fit",
        help="keep in host memory what the card has no room for, unless other flags place the model",
    )
    n_gpu_layers: int | None = option(
        None,
        label="the number of layers",
        check=checks.gpu_layers,
        flags="-ngl --gpu-layers --n-gpu-layers",
        help="the last N layers run on the device, and the others on the CPU; or all or auto (default: auto)",
    )
    cpu_moe: bool = option(
        False,
        label="cpu_moe",
        check=checks.switch,
        flags="-cmoe --cpu-moe",
        help="keep the experts on the CPU",
    )
    n_cpu_moe: int = option(
        0,
        label="the number of layers",
        check=Range(int, 0),
        flags="-ncmoe --n-cpu-moe",
        help="keep the experts of the first N layers on the CPU",
    )
    n_cpu_ffn: int = option(
        0,
        label="the number of layers",
        check=Range(int, 0),
        flags="-ncffn --n-cpu-ffn",
        help="keep the dense feed-forward weights of the first N layers on the CPU",
    )
    override_tensor: Any = option(
        None,
        label="override_tensor",
        check=tensor_overrides,
        flags="-ot --override-tensor",
        help="keep the tensors whose names match a regular expression on the CPU, or with =SYCL0 on the card",
    )
    op_offload: bool = option(
        True,
        label="op_offload",
        check=checks.switch,
        flags="--no-op-offload",
        help="let the CPU multiply the weights in host memory in large batches too, and never stream them to the card",
    )
    op_offload_min_batch: int | None = option(
        None,
        label="the smallest streamed batch",
        check=Range(int, 1),
        flags="--op-offload-min-batch",
        help="stream weights in host memory to the card for batches of at least N tokens (default: where the "
        "measured link is faster than the CPU)",
    )
    split_mode: str | None = option(
        None,
        label="a split mode",
        check=OneOf(("none", "layer", "tensor", "context")),
        flags="-sm --split-mode",
        help="how devices divide the model: layer gives each some layers, tensor splits heads and feed-forward "
        "columns, context splits the cache's positions, and none uses one device",
    )
    tensor_split: Sequence[float] | str | None = option(
        None,
        label="the tensor split",
        check=checks.shares,
        flags="-ts --tensor-split",
        help="each device's share of the layers, such as 3,1 (default: by free memory)",
    )
    main_gpu: int = option(
        0,
        label="the main GPU",
        check=Range(int, 0),
        flags="-mg --main-gpu",
        help="with -sm none, the index of the card to use",
    )
    ranks: int | None = option(
        None,
        label="the number of ranks",
        check=Range(int, 1, MAX_RANKS),
        flags="--ranks",
        help="start this many ranks on one device",
    )

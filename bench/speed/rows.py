"""Turning a measurement into an output row, which has llama-bench's fields and then syclama's own."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from math import prod

import gguf
import numpy as np

from bench.speed import work
from bench.speed.contexts import SyclamaContext
from bench.speed.output import Row
from bench.speed.peers.interface import PeerContext
from gguf_io import GGUFFile
from gguf_io.layout import NEWER_FILE_TYPES
from graphs.tuning import limits
from sycl_backend import default_backend
from syclama.placement import Placement
from syclama.weights.shard import Shard


def _stddev(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0


def _model_type(file: GGUFFile) -> str:
    """Return the model's name, followed by its quantization unless the name already has that."""
    file_types = {kind.name: int(kind) for kind in gguf.LlamaFileType} | NEWER_FILE_TYPES
    quantizations = {number: file_type.partition("_")[2] for file_type, number in file_types.items()}
    name = file.get("general.name", str, file.path.stem)
    quantization = quantizations.get(file.get("general.file_type", int, -1), "")
    return name if quantization.lower() in name.lower() else f"{name} {quantization}"


def _limit_share(context: SyclamaContext) -> tuple[str, float]:
    """Return the name of the device's limit that applies to the test, and the share of it that was reached.

    The name is empty if no single limit applies: the model runs on several devices, or the test both prefills and
    decodes.
    """
    test = context.test
    memory_plan = context.executor.memory_plan
    device = context.executor.device
    seconds = float(np.mean(context.seconds))
    if memory_plan.shard != Shard() or (test.n_prompt and test.n_gen):
        return "", 0.0
    if test.n_prompt:
        return "f32 FMA", work.prefill_flops(memory_plan, test) / seconds / limits.fma_flops(device)
    return "memory", work.decode_bytes(memory_plan, test) / seconds / limits.memory_bytes_per_second(device)


def row(context: SyclamaContext, model_name: str, n_batch: int, n_ubatch: int, placement: Placement) -> Row:
    """Return the row of a context that has been timed. Fields that mean nothing here have fixed values."""
    executor = context.executor
    settings = executor.memory_plan.settings
    file = executor.memory_plan.network.weights.file
    hardware = executor.device.hardware
    backend = default_backend()
    all_hardware = [found.facts.hardware for found in backend.devices]
    device_labels = [backend.select(str(name)).label for name in placement.names or ["0"]]
    ranks_per_device = max(placement.n_ranks // len(device_labels), 1)
    cache_is_quantized = settings.type_k.quantized or settings.type_v.quantized
    nanoseconds = 1e9 * np.array(context.seconds)
    limit_kind, limit_share = _limit_share(context)
    return {
        "build_commit": f"syclama {metadata.version('syclama')}",
        "build_number": 0,
        "cpu_info": ", ".join(each.name for each in all_hardware if each.kind == "cpu"),
        "gpu_info": hardware.name if hardware.kind == "gpu" else "",
        "backends": "SYCL",
        "model_filename": model_name,
        "model_type": _model_type(file),
        "model_size": sum(tensor.nbytes for tensor in file.tensors.values()),
        "model_n_params": sum(prod(tensor.shape) for tensor in file.tensors.values()),
        "n_batch": n_batch,
        "n_ubatch": n_ubatch,
        "n_threads": hardware.compute_units if hardware.kind == "cpu" else 1,
        "cpu_mask": "0x0",
        "cpu_strict": False,
        "poll": 0,
        "type_k": settings.type_k.name,
        "type_v": settings.type_v.name,
        "n_gpu_layers": placement.gpu_layers,
        "n_cpu_moe": max(executor.memory_plan.shard.offload.expert_layers, default=-1) + 1,
        "split_mode": placement.split,
        "main_gpu": 0,
        "no_kv_offload": False,
        "flash_attn": 1,
        "devices": "/".join(device_labels * ranks_per_device),
        "tensor_split": "/".join(f"{share:.2f}" for share in placement.tensor_split or [0]),
        "tensor_buft_overrides": ";".join(placement.tensor_overrides) or "none",
        "embeddings": False,
        "no_op_offload": 0,
        "no_host": False,
        **context.test._asdict(),
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": int(nanoseconds.mean()),
        "stddev_ns": int(_stddev(nanoseconds)),
        "avg_ts": float(context.speeds.mean()),
        "stddev_ts": _stddev(context.speeds),
        "kv_exact": int(settings.kv_exact) if cache_is_quantized else 0,
        "attn": settings.policy.mode,
        "attn_path": "+".join(dict.fromkeys(plan.path for plan in executor.plans.values())),
        "int8_prefill": settings.int8_prefill,
        "workspace_bytes": executor.peak_workspace_bytes,
        "limit_kind": limit_kind,
        "limit_share": limit_share,
        "samples_ns": nanoseconds.astype(int).tolist(),
        "samples_ts": context.speeds.tolist(),
    }


def peer_fields(prefix: str, context: SyclamaContext, peers: Sequence[PeerContext]) -> Row:
    """Return the fields that compare syclama with the fastest of a peer's contexts."""
    fastest = max(peers, key=lambda peer: peer.speeds.mean())
    ratio_by_round = context.speeds / fastest.speeds
    return {
        **{f"{prefix}_{name}": value for name, value in fastest.setting_fields.items()},
        f"{prefix}_avg_ts": float(fastest.speeds.mean()),
        f"{prefix}_stddev_ts": _stddev(fastest.speeds),
        f"{prefix}_ratio": float(context.speeds.mean() / fastest.speeds.mean()),
        f"{prefix}_ratio_stddev": _stddev(ratio_by_round),
    }

"""A measurement as a row of llama-bench's fields, followed by our own."""

from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from math import prod
from typing import Any

import gguf
import numpy as np

from bench.speed import work
from bench.speed.contender import Ours
from bench.speed.peer import Peer
from gguf_io import GGUFFile
from graphs.tuning import limits
from sycl_backend import default_backend
from syclama.placement import Placement
from syclama.weights.shard import Shard

Row = dict[str, Any]
PEER_ROLES = ("peer", "peer_f16")  # with our cache type, and with f16


def _spread(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else 0.0


def _model_type(file: GGUFFile) -> str:
    labels = {int(kind): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    name = file.get("general.name", str, file.path.stem)
    label = labels.get(file.get("general.file_type", int, -1), "")
    return name if label.lower() in name.lower() else f"{name} {label}"


def _limit_share(ours: Ours) -> tuple[str, float]:
    """A test that has both a prompt and generation has no one limit."""
    executor, test, seconds = ours.executor, ours.test, float(np.mean(ours.samples))
    if executor.memory_plan.shard != Shard():  # several devices have no one limit either
        return "", 0.0
    if not test.n_gen:
        return "f32 FMA", work.prompt_flops(executor.memory_plan, test) / seconds / limits.fma_flops(executor.device)
    if not test.n_prompt:
        return "memory", work.generation_bytes(executor.memory_plan, test) / seconds / limits.memory_bytes_per_second(
            executor.device
        )
    return "", 0.0


def row(ours: Ours, model_name: str, n_batch: int, n_ubatch: int, placement: Placement) -> Row:
    memory_plan, facts, plans = ours.executor.memory_plan, ours.executor.device.facts, ours.executor.plans.values()
    file, nanoseconds, (limit, share) = (
        memory_plan.network.weights.file,
        1e9 * np.array(ours.samples),
        _limit_share(ours),
    )
    backend = default_backend()
    labels = [backend.select(str(name)).label for name in placement.names or ["0"]]
    return {
        "build_commit": f"syclama {metadata.version('syclama')}",
        "build_number": 0,
        "cpu_info": ", ".join(
            found.facts.hardware.name for found in backend.devices if found.facts.hardware.kind == "cpu"
        ),
        "gpu_info": facts.hardware.name if facts.hardware.kind == "gpu" else "",
        "backends": "SYCL",
        "model_filename": model_name,
        "model_type": _model_type(file),
        "model_size": sum(tensor.nbytes for tensor in file.tensors.values()),
        "model_n_params": sum(prod(tensor.shape) for tensor in file.tensors.values()),
        "n_batch": n_batch,
        "n_ubatch": n_ubatch,
        "n_threads": facts.hardware.compute_units if facts.hardware.kind == "cpu" else 1,
        "cpu_mask": "0x0",
        "cpu_strict": False,
        "poll": 0,
        "type_k": memory_plan.settings.type_k.name,
        "type_v": memory_plan.settings.type_v.name,
        "n_gpu_layers": placement.gpu_layers,
        "n_cpu_moe": memory_plan.shard.offload.n_moe_layers,
        "split_mode": placement.split,
        "main_gpu": 0,
        "no_kv_offload": False,
        "flash_attn": 1,
        "devices": "/".join(labels * (placement.n_ranks // len(labels))),
        "tensor_split": "0.00",
        "tensor_buft_overrides": "none",
        "embeddings": False,
        "no_op_offload": 0,
        "no_host": False,
        **ours.test._asdict(),
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": int(nanoseconds.mean()),
        "stddev_ns": int(_spread(nanoseconds)),
        "avg_ts": float(ours.speeds.mean()),
        "stddev_ts": _spread(ours.speeds),
        "kv_exact": int(memory_plan.settings.kv_exact)
        * (memory_plan.settings.type_k.quantized or memory_plan.settings.type_v.quantized),
        "attn": memory_plan.settings.policy.mode,
        "attn_path": "+".join(dict.fromkeys(plan.path for plan in plans)),
        "workspace_bytes": ours.executor.peak_workspace_bytes,
        "limit_kind": limit,
        "limit_share": share,
        "samples_ns": nanoseconds.astype(int).tolist(),
        "samples_ts": ours.speeds.tolist(),
    }


def peer_fields(role: str, ours: Ours, candidates: Sequence[Peer]) -> Row:
    """The faster of `candidates`. Each ratio is of two runs from the same round."""
    best = max(candidates, key=lambda peer: peer.speeds.mean())
    ratios = ours.speeds / best.speeds
    return {
        f"{role}_flash_attn": int(best.setting.flash),
        f"{role}_avg_ts": float(best.speeds.mean()),
        f"{role}_stddev_ts": _spread(best.speeds),
        f"{role}_ratio": float(ours.speeds.mean() / best.speeds.mean()),
        f"{role}_ratio_stddev": _spread(ratios),
    }

"""Weights that stay mapped from the model's file: their logits, which ones are chosen, and damage to the file."""

import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import gguf_io
import host_os
import syclama
from tests.support.full_shapes import write_sparse
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(40)
GIB = 1 << 30
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Windows lets nobody truncate a mapped file")


def context_of(path, **options):
    return syclama.load(path, **options).context(128, "f32", "f32")


def logits_of(context):
    return np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS, [36, 39])])


def test_mapped_weights_give_the_logits_of_resident_ones_and_of_transformers(family):
    path, reference = family("qwen3moe")
    model = syclama.load(path, load_mode="mmap")
    weights = model.network.weights
    assert weights.mapped.nbytes > 10 * weights.nbytes
    logits = logits_of(model.context(128, "f32", "f32"))
    assert np.array_equal(logits, logits_of(context_of(path)))
    assert worst_nmse(logits, transformers_logits(reference, TOKENS)) <= 1e-5


def test_the_host_maps_its_part_of_a_split_file(family, llama_cpp, tmp_path):
    path, reference = family("qwen3moe")
    command = [llama_cpp("llama-gguf-split"), "--split-max-tensors", "7", path, tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)
    model = syclama.load(min(tmp_path.glob("part*")), load_mode="mmap", cpu_moe=True)
    assert model.network.host.weights.mapped.nbytes and not model.network.weights.mapped.nbytes
    assert worst_nmse(logits_of(model.context(128, "f32", "f32")), transformers_logits(reference, TOKENS)) <= 1e-5


def test_mapped_weights_are_streamed_to_a_card_and_fill_its_cache_of_experts(family):
    path, reference = family("qwen3moe")
    model = syclama.load(path, "cpu", load_mode="mmap", cpu_moe=True, op_offload_min_batch=33)
    context = model.context(128, "f32", "f32", n_ubatch=40, moe_cache_mib=7)
    executor = context._executor
    logits = [context.eval(TOKENS[:33], all_logits=True)]
    for token in TOKENS[33:]:
        logits.append(context.eval([token], all_logits=True))
        executor.device.copy_queue.wait()
    assert worst_nmse(np.concatenate(logits), transformers_logits(reference, TOKENS)) <= 1e-5
    assert executor.n_streamed_batches == 1 and executor.memory_plan.expert_cache.totals["hits"]


def test_tables_and_experts_are_mapped_first_and_no_more_than_must_be(cli, tmp_path, monkeypatch):
    path = write_sparse("qwen3-30b-a3b:q4_k_m:8", tmp_path / "model.gguf")
    tensors = gguf_io.read(path).tensors
    table_bytes = tensors["token_embd.weight"].nbytes
    expert_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if "_exps" in name)

    def planned(free_bytes, *flags):
        monkeypatch.setattr(host_os, "available_memory", lambda: free_bytes)
        return json.loads(cli("plan", "-m", path, "-dev", "cpu", "--json", *flags).out)

    whole = planned(8 * GIB)
    assert whole["mapped_bytes"] == 0
    for flags in ([], ["-c", "max"]):
        part = planned(2 * GIB, *flags)
        assert part["fits"] and part["n_ctx"] >= 4096
        assert part["weights_bytes"] + part["mapped_bytes"] == whole["weights_bytes"]
        assert table_bytes < part["mapped_bytes"] < table_bytes + expert_bytes
        assert GIB < part["total_bytes"] <= 1.5 * GIB
    assert not planned(2 * GIB, "--no-mmap")["fits"]

    weights = syclama.model.open_model(path, syclama.placement.Placement(("cpu",))).network.weights
    weights.mapped.keep_more(table_bytes + expert_bytes)
    names = [weights.name_of(each.matrix) for each in weights.projections if each.matrix.is_mapped]
    assert weights.tables[0].is_mapped and len(names) == 16 and all("_exps" in name for name in names)


@linux_only
def test_a_model_larger_than_the_limit_on_memory_runs(tmp_path):
    path = write_sparse("qwen3-30b-a3b:q4_0:6", tmp_path / "model.gguf")
    # The runtime's threads and compiler count against the limit too, so it is set once the device is open.
    script = f"""
import resource, syclama, sycl_backend
sycl_backend.open_device("cpu")
used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + {GIB}, used + {GIB}))
print(syclama.load({str(path)!r}, "cpu").context(64).eval([1]).ndim)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert path.stat().st_size > 1.9 * GIB
    assert result.stdout == "1\n", result.stderr
    assert result.stderr.count("stay mapped from the file") == 1


def test_damage_is_found_by_the_batch_that_reads_it(family, tmp_path):
    name = "blk.1.ffn_down_exps.weight"
    tensor = gguf_io.read(family("qwen3moe")[0]).tensors[name]
    values = tensor.read().view(np.float32).reshape(tensor.shape)
    values[:, 5, 9] = np.nan
    path = edited_copy(family("qwen3moe")[0], tmp_path / "nan.gguf", tensors={name: ("f32", tensor.shape, values)})
    context = context_of(path, load_mode="mmap")
    with pytest.raises(syclama.Error, match=f"{name} holds NaN or infinity"):
        context.eval(TOKENS[:3])


@linux_only
def test_a_replaced_file_goes_on_and_a_truncated_one_is_an_error(family, tmp_path):
    path = shutil.copy(family("qwen3moe")[0], tmp_path / "model.gguf")
    context = context_of(path, load_mode="mmap")
    expected = context.eval(TOKENS[:3])
    moved = path.rename(tmp_path / "moved.gguf")
    path.write_bytes(b"another file")
    context.truncate(0)
    assert np.array_equal(context.eval(TOKENS[:3]), expected)
    os.truncate(moved, 100)
    with pytest.raises(syclama.Error, match="has changed while its weights were in use"):
        context.eval(TOKENS[:3])


@linux_only
def test_a_writer_waits_for_the_batch(family, tmp_path):
    path = shutil.copy(family("qwen3moe")[0], tmp_path / "model.gguf")
    tensor = gguf_io.read(path).tensors["output.weight"]
    writer = threading.Thread(target=os.truncate, args=(path, 0))
    with tensor.file_in_use():
        with pytest.raises(BlockingIOError):
            os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        writer.start()
        assert tensor.data.any()
    writer.join()
    assert path.stat().st_size == 0

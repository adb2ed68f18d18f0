"""The CPU's kernels read weights in GGUF's layout. They are compared with the `gguf` package and float64 NumPy."""

import numpy as np

from bench.ops.transfer import read_rows, upload_rows
from dequant import F32, FORMATS
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix, embed, matmul
from graphs.tuning import blocks
from sycl_backend import CommandGraph, ExecutableGraph, default_backend
from tests.support.devices import guarded_device

N_ROWS = 96
# Rows this long take several panels. The first has words that do not come in fours, with its extra bytes last.
COLUMNS = 4352
SAMPLE = [("q3_k", None), ("mxfp4", "amx-emulated"), ("f16", "plain"), ("f8_e4m3", None)]
TOLERANCE = 5e-4  # This is the operation suite's for a matmul.


def pytest_generate_tests(metafunc):
    cases = [(name, None) for name in FORMATS] + SAMPLE[1:3] if metafunc.config.getoption("exhaustive") else SAMPLE
    metafunc.parametrize(("name", "variant"), cases)


def nmse(found, expected):
    return np.sum((found - expected) ** 2) / np.sum(expected**2)


def test_matmul_and_lookup_read_the_file_and_find_its_damage(name, variant):
    device = guarded_device(variant) if variant else default_backend().host(default_backend().host_facts())
    format = FORMATS[name]
    rng = np.random.default_rng(0)
    data = blocks.random_blocks(rng, name, N_ROWS, COLUMNS)
    weights = blocks.dequantize(data, name).astype(np.float64)
    damage = device.upload(np.zeros(1, np.uint64))
    matrix = Matrix(device.facts, COLUMNS, [(format, N_ROWS)])
    matrix.keep_in_file(damage)
    assert not matrix.buffers
    matrix.slabs[0].buffer.attach(data)

    x = rng.standard_normal((70, COLUMNS), np.float32)
    batches = [(1, Int8Prefill.OFF), (5, Int8Prefill.OFF), (70, Int8Prefill.OFF)]
    if format != F32 and not variant:
        batches.append((70, Int8Prefill.ALWAYS))
    graphs = [CommandGraph(device.facts) for _ in range(len(batches) + 1)]
    outs = [upload_rows(device, np.zeros((n_tokens, N_ROWS))) for n_tokens, _ in batches]
    for graph, out, (n_tokens, int8) in zip(graphs, outs, batches, strict=False):
        matmul(graph, upload_rows(device, x[:n_tokens]), matrix, out, int8=int8)
    looked_up = upload_rows(device, np.zeros((2, COLUMNS)))
    embed(graphs[-1], matrix, device.upload(np.int32([N_ROWS - 1, 7])), 2)
    graphs[-1].steps[0].arguments["out"] = looked_up.place
    device.programs.prepare([kernel for graph in graphs for kernel in graph.kernels])
    executables = [ExecutableGraph(device, graph) for graph in graphs]

    for executable in executables:
        executable.run()
    for out in outs:
        assert nmse(read_rows(device, out), x[: out.count] @ weights.T) <= TOLERANCE
    assert nmse(read_rows(device, looked_up), weights[[N_ROWS - 1, 7]]) <= 1e-12
    assert device.read(damage, 1, np.uint64) == 0

    if not format.quantized or format.random_blocks.fp16_fields:
        data[7, -format.block_bytes :] = 0xFF
        for executable in executables:
            device.write(damage, np.zeros(1, np.uint64))
            executable.run()
            assert 0 <= int(device.read(damage, 1, np.uint64)[0]) - data.ctypes.data < data.nbytes

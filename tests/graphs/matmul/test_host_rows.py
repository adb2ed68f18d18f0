"""Rows that cross from the host must equal those that the card would have repacked from the file itself."""

import numpy as np
import pytest

from bench.ops.streaming import interleaved
from bench.ops.transfer import upload_matrix
from dequant import FORMATS
from graphs.matmul import Matrix
from graphs.matmul.host_rows import fetch, host_rows
from sycl_backend import Buffer, CommandGraph, ExecutableGraph, bounce, default_backend
from tests.support.devices import fresh_device

N_ROWS = 96
N_COLUMNS = 768


@pytest.mark.parametrize(("host_lanes", "card_lanes"), [(8, 16), (16, 8), (16, 16), (None, 8), (None, 16)])
def test_rows_arrive_in_the_layout_of_the_card(host_lanes, card_lanes, monkeypatch):
    """Without `host_lanes`, the rows are mapped, and go round the ring of bounce buffers several times."""
    monkeypatch.setattr(bounce, "_PIECE_BYTES", 2000)
    backend = default_backend()
    cpu = backend.select("cpu")
    card = backend.create_device(cpu.handle, cpu.facts.with_hardware(family="gpu", lanes=card_lanes, isa="plain"))
    host = backend.host(backend.host_facts())
    for format in FORMATS.values():
        row_bytes = format.row_bytes(N_COLUMNS)
        rows = np.random.default_rng(0).integers(0, 256, (N_ROWS, row_bytes), np.uint8)
        matrix = Matrix(host.facts.with_hardware(lanes=host_lanes or 16), N_COLUMNS, [(format, N_ROWS)])
        if host_lanes:
            assert not host.allocate_pinned(matrix.buffers, card)
            host.write(matrix.slabs[0].buffer, interleaved(rows, format, host_lanes))
        else:
            matrix.keep_in_file(Buffer(8))
            matrix.slabs[0].buffer.attach(rows)
        ((_, span),) = host_rows(matrix, range(32, N_ROWS))
        target = card.buffer(span.nbytes)
        graph = CommandGraph(card.facts)
        copy = fetch(graph, span, target, card.buffer(span.nbytes))
        card.copy_queue.start([copy])
        card.copy_queue.acquire([copy.target.buffer])
        ExecutableGraph(card, graph).run()
        arrived = card.read(target, (span.n_rows, row_bytes), np.uint8)
        assert np.array_equal(arrived, interleaved(rows, format, card_lanes)[32:]), format


@pytest.mark.parametrize(("name", "columns"), [("f16", 43), ("f32", 43), ("f8_e4m3", 43), ("mxfp4", 96)])
def test_a_card_pads_the_rows_and_columns_that_it_loads(name, columns):
    card = fresh_device()
    format = FORMATS[name]
    rows = np.random.default_rng(0).integers(0, 256, (37, format.row_bytes(columns)), np.uint8)
    matrix = upload_matrix(card, columns, [(name, rows)])
    padded = np.zeros((matrix.padded_rows, format.row_bytes(matrix.padded_columns)), np.uint8)
    padded[: len(rows), : rows.shape[1]] = rows
    assert np.array_equal(card.read(matrix.slabs[0].buffer, padded.shape, np.uint8), interleaved(padded, format, 16))

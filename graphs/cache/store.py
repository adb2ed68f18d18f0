"""Launches the kernel that writes K and V into the KV cache, and gives Q the same RoPE and Hadamard rotation as K."""

from functools import cache

from graphs.cache.pool import PagePool
from graphs.cache.shape import HeadLayout
from graphs.rope import RopeTable
from graphs.rows import Rows
from sycl_backend import Argument, CommandGraph, Kernel, Place, Scratch, ceil_div, constants, read_cl

_GPU_TASK_VECTORS = 2  # Two vectors of 16 are one quantized block, which fits a work-item's registers.


def hadamard_code() -> str:
    """Return the device code of the Hadamard rotation, with which attention also rotates its output back."""
    return read_cl(__file__, "hadamard")


@cache
def _kernel(layout: HeadLayout, task_vectors: int, rope_dims: int, interleaved: bool, has_fp16_pages: bool) -> Kernel:
    defines = constants(
        ROPE_DIMS=rope_dims,
        INTERLEAVED=interleaved,
        ROTATION_K=layout.rotation_k,
        ROTATION_V=layout.rotation_v,
        TASK_VECTORS=task_vectors,
        HAS_FP16_PAGES=has_fp16_pages,
    )
    fp16_code = layout.fp16_code() if has_fp16_pages else ""
    return Kernel("store", defines, layout.code(), fp16_code, hadamard_code(), read_cl(__file__, "store"))


def _rows_arguments(name: str, rows: Rows | None) -> dict[str, Argument]:
    if rows is None:
        return {name: None, f"{name}_stride": 0}
    return {name: rows.place, f"{name}_stride": rows.stride}


def store(
    graph: CommandGraph,
    pool: PagePool,
    *,
    q: Rows | None = None,
    kv: tuple[Rows, Rows] | None = None,
    slots: Place | None = None,
    fp16_slots: Place | None = None,
    table: RopeTable | None = None,
) -> Scratch:
    """Store `kv` in `pool`, and return `q` as attention reads it: dense f32 [token][head][padded head size].

    Args:
        q: The queries, as [token][head][head size]. Either this or `kv` may be left out.
        kv: K and V in the same form.
        slots: An int for each token, `page * page_size + offset`. A token with -1 is not stored.
        fp16_slots: The same for the pool's FP16 pages, if it has any.
        table: RoPE's cosines and sines for these tokens, if Q and K get RoPE.
    """
    layout = pool.shape.layout
    hardware = graph.facts.hardware
    k, v = kv or (None, None)
    any_input = q or k
    assert any_input
    n_tokens = any_input.count
    n_q_heads = q.width // layout.head_dim if q else 0
    n_kv_heads = pool.shape.n_kv_heads if kv else 0
    query_width = n_q_heads * layout.padded_k
    queries = Scratch(("queries", query_width), 4 * n_tokens * query_width)

    head_vectors = max(layout.padded_k, layout.padded_v) // 16
    task_vectors = _GPU_TASK_VECTORS if hardware.family == "gpu" else head_vectors
    n_v_heads = 0 if layout.latent else n_kv_heads
    tasks = n_tokens * (n_q_heads + n_kv_heads + n_v_heads) * ceil_div(head_vectors, task_vectors)
    rope_dims = table.rope.dims if table else 0
    interleaved = table.rope.interleaved if table else False
    graph.launch(
        _kernel(layout, task_vectors, rope_dims, interleaved, pool.fp16_pool is not None),
        tasks,
        grain=min(16, ceil_div(tasks, hardware.compute_units)),
        independent=False,
        slots=slots,
        fp16_slots=fp16_slots,
        n_q=n_q_heads,
        n_kv=n_kv_heads,
        queries=queries if q else None,
        **_rows_arguments("q", q),
        **_rows_arguments("k", k),
        **_rows_arguments("v", v),
        **_rows_arguments("rope", table.rows if table else None),
        **pool.arguments,
        **pool.fp16_arguments,
    )
    return queries

"""Writing K and V into the cache, and giving Q the same position embedding and rotation as K."""

from functools import cache

from graphs.cache.pool import PagePool
from graphs.cache.shape import HeadLayout
from graphs.rope import RopeTable
from graphs.rows import Rows
from sycl_backend import Argument, CommandGraph, Kernel, Place, Scratch, ceil_div, constants, read_cl


def hadamard_code() -> str:
    return read_cl(__file__, "hadamard")


@cache
def _kernel(layout: HeadLayout, share: int, rope_dims: int, interleaved: bool, twins: bool) -> Kernel:
    turns = constants(
        ROPE_DIMS=rope_dims, INTERLEAVED=interleaved, ROTATION_K=layout.rotation_k, ROTATION_V=layout.rotation_v
    )
    code = layout.code() + (layout.twin_code() if twins else "")
    return Kernel(
        "store", turns, constants(SHARE=share, TWINS=twins), code, hadamard_code(), read_cl(__file__, "store")
    )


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
    """Put `kv` in `slots`, and return `q` as attention reads it: dense [token][head][padded head size]."""
    layout = pool.shape.layout
    k, v = kv or (None, None)
    n_tokens = next(rows.count for rows in (q, k) if rows)
    n_q, n_kv = q.width // layout.head_dim if q else 0, pool.shape.n_kv_heads if kv else 0
    queries = Scratch(("queries", n_q * layout.padded_k), 4 * n_tokens * n_q * layout.padded_k)
    inputs: dict[str, Argument] = {}
    for name, rows in (("q", q), ("k", k), ("v", v), ("table", table.rows if table else None)):
        inputs |= {name: rows.place if rows else None, f"{name}_stride": rows.stride if rows else 0}
    vectors = max(layout.padded_k, layout.padded_v) // 16
    share = 2 if graph.facts.hardware.family == "gpu" else vectors
    rope = (table.rope.dims, table.rope.interleaved) if table else (0, False)
    tasks = n_tokens * (n_q + (1 if layout.latent else 2) * n_kv) * ceil_div(vectors, share)
    graph.launch(
        _kernel(layout, share, *rope, pool.fp16_pool is not None),
        tasks,
        grain=min(16, ceil_div(tasks, graph.facts.hardware.compute_units)),
        independent=False,
        slots=slots,
        fp16_slots=fp16_slots,
        n_q=n_q,
        n_kv=n_kv,
        queries=queries if q else None,
        **inputs,
        **pool.arguments,
        **pool.twin_arguments,
    )
    return queries

"""Cases for ROPE and SET_ROWS. One operation does both: it applies RoPE to Q and K, and writes K and V to the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, require_close, run
from bench.ops.transfer import upload_rows
from dequant import F32, FORMATS, WRITABLE_FORMATS, Strided, convert
from graphs.cache import CacheShape, HeadLayout, PagePool, store
from graphs.rope import Rope, rope_table
from graphs.tuning import blocks
from sycl_backend import CommandGraph, Device

_PAGE_SIZE = 16
_N_PAGES = 4


def _new_pool(device: Device, n_heads: int, layout: HeadLayout) -> PagePool:
    pool = PagePool(device.facts, CacheShape(n_heads, layout, page_size=_PAGE_SIZE), _N_PAGES)
    device.allocate(pool.buffers)
    return pool


def _read_cache(device: Device, pool: PagePool, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the K and the V in `slots`, each [slots, heads, size], as the `gguf` package dequantizes their bytes."""
    layout = pool.shape.layout
    n_heads = pool.shape.n_kv_heads
    pages = device.read(pool.page(0), (_N_PAGES, n_heads, pool.shape.page_bytes // n_heads), np.uint8)
    # Within a page, each head has all its K rows and then all its V rows.
    k_bytes, v_bytes = np.split(pages, [_PAGE_SIZE * layout.type_k.row_bytes(layout.padded_k)], axis=2)

    def dequantize(data: np.ndarray, format_name: str, head_size: int) -> np.ndarray:
        rows = data.reshape(_N_PAGES, n_heads, _PAGE_SIZE, -1)[slots // _PAGE_SIZE, :, slots % _PAGE_SIZE]
        return blocks.dequantize(rows, format_name)[..., :head_size]

    k = dequantize(k_bytes, layout.type_k.name, layout.head_dim)
    v = dequantize(v_bytes, layout.type_v.name, layout.head_dim_v)
    return k, v


@dataclass(frozen=True)
class RopeCase(Case):
    """Applies RoPE to the first `n_dims` channels of Q and K, at random positions. V must be stored unchanged."""

    OP = "ROPE"

    head: int
    """The head size."""
    n_dims: int
    interleaved: bool
    last_position: int
    sections: tuple[int, int] | None = None
    """With M-RoPE, the numbers of pairs that follow an image's rows and its columns."""

    def check(self, device: Device) -> str:
        rng = self.rng()
        n_tokens = 19
        n_heads = 3
        q, k, v = rng.standard_normal((3, n_tokens, n_heads, self.head), np.float32)
        frequencies = (1e4 ** (-np.arange(0, self.n_dims, 2) / self.n_dims)).astype(np.float32)
        positions = rng.integers(0, self.last_position, n_tokens, np.int32)
        grid_offsets = rng.integers(0, 50, (n_tokens, 2), np.int32)
        slots = np.arange(n_tokens, dtype=np.int32)

        graph = CommandGraph(device.facts)
        pool = _new_pool(device, n_heads, HeadLayout(self.head, self.head, F32, F32))
        rope = Rope(device.upload(frequencies), self.n_dims, self.interleaved, sections=self.sections)
        table = rope_table(graph, rope, device.upload(positions), n_tokens, device.upload(grid_offsets))
        q_rows, k_rows, v_rows = (upload_rows(device, x.reshape(n_tokens, -1)) for x in (q, k, v))
        queries = store(graph, pool, q=q_rows, kv=(k_rows, v_rows), slots=device.upload(slots), table=table)
        # The heads of the rotated queries are padded, so they are copied to a dense array.
        q_out = device.buffer(q.nbytes)
        padded = Strided.dense(queries, F32, n_heads, pool.shape.layout.padded_k)
        convert(graph, padded, Strided.dense(q_out, F32, n_heads, self.head), q.shape)
        run(device, graph)

        pair_positions = np.tile(positions[:, None], len(frequencies))
        for axis, n_pairs in enumerate(self.sections or ()):
            pair_positions[:, 1 + axis : 3 * n_pairs : 3] += grid_offsets[:, [axis]]
        # The angles are computed in f32, as they are when models are trained.
        angles = pair_positions.astype(np.float32) * frequencies
        got_k, got_v = _read_cache(device, pool, slots)
        require_close("V", got_v, v, 0)
        require_close("K", got_k, reference.rope(k, angles, self.interleaved), NMSE)
        return require_close("Q", device.read(q_out, q.shape), reference.rope(q, angles, self.interleaved), NMSE)


@dataclass(frozen=True)
class SetRows(Case):
    """Writes K and V to random slots. The cache must hold ggml's quantization of them."""

    OP = "SET_ROWS"

    type: str
    head: int
    """The head size."""
    rotate: bool
    """Whether the cache applies the Hadamard rotation before it quantizes."""

    def _values(self, rng: np.random.Generator, side: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return an input for K or V, and the values that the cache must then hold."""
        if not self.rotate and self.type != "iq4_nl":
            given = rng.standard_normal(shape, np.float32)
            return given, blocks.dequantize(blocks.quantize(given, self.type), self.type)
        # Rounding in the rotation could change a code, and `gguf` cannot quantize to iq4_nl. These cases therefore
        # start from values that the type holds exactly. The rotation is its own inverse.
        stored = blocks.storable(rng, self.type, shape)
        given = reference.rotate(stored, side, self.type) if self.rotate else stored
        return given, stored

    def check(self, device: Device) -> str:
        rng = self.rng()
        n_tokens = 23
        n_heads = 2
        slots = rng.permutation(_PAGE_SIZE * _N_PAGES)[:n_tokens].astype(np.int32)
        k, want_k = self._values(rng, "k", (n_tokens, n_heads, self.head))
        v, want_v = self._values(rng, "v", (n_tokens, n_heads, self.head))

        graph = CommandGraph(device.facts)
        cache_format = FORMATS[self.type]
        pool = _new_pool(device, n_heads, HeadLayout(self.head, self.head, cache_format, cache_format, self.rotate))
        k_rows = upload_rows(device, k.reshape(n_tokens, -1))
        v_rows = upload_rows(device, v.reshape(n_tokens, -1))
        store(graph, pool, kv=(k_rows, v_rows), slots=device.upload(slots))
        run(device, graph)

        got = np.stack(_read_cache(device, pool, slots))
        return require_close("K and V", got, np.stack([want_k, want_v]), NMSE if self.rotate else 0)


def cases() -> Iterator[Case]:
    rope_sizes = ((64, 64), (256, 64), (80, 20), (100, 100))
    for (head, n_dims), interleaved, last_position in product(rope_sizes, (True, False), (100, 1 << 20)):
        yield RopeCase(head, n_dims, interleaved, last_position)
    yield RopeCase(64, 64, False, 100, sections=(9, 7))
    yield RopeCase(256, 64, False, 1 << 20, sections=(11, 10))
    for name, cache_format in WRITABLE_FORMATS.items():
        if cache_format.quantized:
            yield SetRows(name, 96, rotate=False)
            yield SetRows(name, 128, rotate=True)
            yield SetRows(name, 192, rotate=True)
        else:
            yield SetRows(name, 72, rotate=False)

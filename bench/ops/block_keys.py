"""Cases for STORE_BLOCK_KEYS: an indexer pools the keys of each block of positions, and prepares its queries."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from bench.ops import reference
from bench.ops.case import NARROW_NMSE, NMSE, Case, require_close, run
from bench.ops.transfer import read_rows, upload_rows
from graphs.cache import PageTable
from graphs.cache.block_key import BlockKeyLayout
from graphs.cache.block_pool import BlockPool, store_block_keys
from graphs.cache.open_blocks import OpenBlocks
from graphs.norm import Norm, norm_gate_add
from graphs.recurrent import Checkpoints
from graphs.rope import Rope, rope_table
from sycl_backend import CommandGraph, Device

_PAGE_SIZE = 16
_N_SEQUENCES = 2
_N_PADDING_ROWS = 2
_EPSILON = 0.1  # One so large shows whether it is added to the mean's squares or to the sum's.
_SECTIONS = (2, 1)


def _rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + _EPSILON) * weight


def _dequantize(rows: np.ndarray, layout: BlockKeyLayout) -> np.ndarray:
    """Return the keys that the bytes [block][bytes] stand for."""
    if not layout.quantized:
        return rows.view(np.float32)[:, : layout.head_dim]
    codes, scales = np.split(rows, [layout.value_bytes], axis=1)
    rotated = codes.view(np.int8) * scales.view(np.float32).astype(np.float64)
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (layout.rotation.bit_length() - 1))
    keys = rotated.reshape(-1, layout.rotation) @ hadamard / layout.rotation
    return keys.reshape(len(rows), -1)[:, : layout.head_dim]


@dataclass(frozen=True)
class StoreBlockKeys(Case):
    """Gives two sequences the same `batches`, at random positions of M-RoPE.

    `batches` are numbers of tokens, joined by "+". A negative one takes so many tokens back.
    """

    OP = "STORE_BLOCK_KEYS"

    hs: int
    nh: int
    type: str
    n_dims: int
    batches: str
    block: int = 4
    interleaved: bool = False

    def check(self, device: Device) -> str:
        rng = self.rng()
        counts = [int(count) for count in self.batches.split("+")]
        layout = BlockKeyLayout(self.hs, quantized=self.type == "i8")
        table = PageTable(_N_SEQUENCES * (sum(map(abs, counts)) + _PAGE_SIZE), _PAGE_SIZE)
        open_blocks = OpenBlocks(self.block, Checkpoints(2 * _N_SEQUENCES), _N_SEQUENCES, 1 - min(*counts, 0))
        pool = BlockPool(layout, self.block, self.n_dims, _PAGE_SIZE, table.n_pages, open_blocks.n_slots)
        device.allocate(pool.buffers)
        weights = rng.uniform(0.5, 1.5, (2, self.hs)).astype(np.float32)

        raw_keys = np.empty((_N_SEQUENCES, 0, self.hs))
        angles = np.empty((_N_SEQUENCES, 0, self.n_dims // 2))
        for count in counts:
            if count < 0:
                raw_keys = raw_keys[:, :count]
                angles = angles[:, :count]
                for seq in range(_N_SEQUENCES):
                    table.truncate(seq, raw_keys.shape[1])
                    open_blocks.truncate(seq, raw_keys.shape[1])
                continue
            batch: dict[Hashable, int] = dict.fromkeys(range(_N_SEQUENCES), count)
            slots = table.append(batch).slots + [-1] * _N_PADDING_ROWS
            block_rows = open_blocks.append(batch, len(slots))
            new_keys, new_angles = self._store(device, rng, pool, weights, slots, block_rows)
            raw_keys = np.hstack([raw_keys, new_keys.reshape(_N_SEQUENCES, count, -1)])
            angles = np.hstack([angles, new_angles.reshape(_N_SEQUENCES, count, -1)])

        n_blocks = raw_keys.shape[1] // self.block
        end = n_blocks * self.block
        means = raw_keys[:, :end].reshape(-1, self.block, 1, self.hs).mean(axis=1)
        first_angles = angles[:, : end : self.block].reshape(len(means), -1)
        want = reference.rope(_rms_norm(means, weights[1]), first_angles, self.interleaved)[:, 0]
        stored = np.vstack([pool.read_keys(device, table[seq].pages, n_blocks) for seq in range(_N_SEQUENCES)])
        return require_close("the keys", _dequantize(stored, layout), want, NARROW_NMSE if layout.quantized else NMSE)

    def _store(
        self,
        device: Device,
        rng: np.random.Generator,
        pool: BlockPool,
        weights: np.ndarray,
        slots: list[int],
        block_rows: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Store one random batch, and check its queries. Return the raw keys and RoPE's angles of its real rows."""
        n_rows = len(slots)
        q = rng.standard_normal((n_rows, self.nh, self.hs), np.float32)
        k = rng.standard_normal((n_rows, self.hs), np.float32)
        frequencies = (1e4 ** (-np.arange(0, self.n_dims, 2) / self.n_dims)).astype(np.float32)
        positions = rng.integers(0, 1000, n_rows, np.int32)
        grid_offsets = rng.integers(0, 50, (n_rows, 2), np.int32)

        graph = CommandGraph(device.facts)
        rope = Rope(device.upload(frequencies), self.n_dims, self.interleaved, sections=_SECTIONS)
        q_rows = upload_rows(device, q.reshape(n_rows, -1))
        queries = store_block_keys(
            graph,
            pool,
            k=upload_rows(device, k),
            k_norm=Norm(device.upload(weights[1]), _EPSILON),
            q=q_rows,
            q_norm=Norm(device.upload(weights[0]), _EPSILON),
            table=rope_table(graph, rope, device.upload(positions), n_rows, device.upload(grid_offsets)),
            block_rows=device.upload(block_rows),
            slots=device.upload(np.array(slots, np.int32)),
        )
        assert queries
        norm_gate_add(graph, queries, out=q_rows)  # Only the graph can read scratch memory.
        run(device, graph)

        pair_positions = np.tile(positions[:, None], len(frequencies))
        for axis, n_pairs in enumerate(_SECTIONS):
            pair_positions[:, 1 + axis : 3 * n_pairs : 3] += grid_offsets[:, [axis]]
        angles = pair_positions.astype(np.float32) * frequencies
        want = reference.rope(_rms_norm(q.astype(np.float64), weights[0]), angles, self.interleaved)
        require_close("the queries", read_rows(device, q_rows).reshape(q.shape), want, NMSE)
        return k[:-_N_PADDING_ROWS], angles[:-_N_PADDING_ROWS]


def cases() -> Iterator[Case]:
    for shape in ((256, 16, "i8", 64), (24, 3, "f32", 12)):
        yield StoreBlockKeys(*shape, "40")
        yield StoreBlockKeys(*shape, "1+1+1+1+1+2+3+4+5+18")  # Batches begin and end at every place in a block.
        yield StoreBlockKeys(*shape, "14+6+-5+1+1+1+-2+9")  # Going back opens finished blocks again.
    yield StoreBlockKeys(128, 4, "i8", 64, "3+30+7", block=16)
    yield StoreBlockKeys(72, 2, "f32", 20, "3+4", block=2, interleaved=True)

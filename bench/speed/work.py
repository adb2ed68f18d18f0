"""The arithmetic and the memory traffic that a test needs at the least, to set its speed beside the device's limits."""

from math import prod

from bench.speed.contender import Test
from syclama.runtime.layout import Layout


def _keys_seen(first: int, count: int, window: int | None) -> int:
    return sum(min(position + 1, window or position + 1) for position in range(first, first + count))


def prompt_flops(layout: Layout, test: Test) -> int:
    """Only the last token needs logits, and so the last layer's work after attention."""
    tensors, last = layout.network.weights.file.tensors, f"blk.{len(layout.network.states) - 1}."
    unneeded = f"{last}ffn", f"{last}attn_output"
    weights = sum(
        prod(t.shape) for name, t in tensors.items() if name.startswith("blk.") and not name.startswith(unneeded)
    )
    states = layout.network.states
    attention = sum(
        s.n_heads * (s.head_dim + s.head_dim_v) * _keys_seen(test.n_depth, test.n_prompt, s.window) for s in states
    )
    return 2 * (weights * test.n_prompt + attention)


def generation_bytes(layout: Layout, test: Test) -> int:
    """A token reads every weight but the embeddings, and all of the cache that it sees."""
    tensors = layout.network.weights.file.tensors
    looked_up = "token_embd.weight" if "output.weight" in tensors else None
    weights = sum(tensor.nbytes for name, tensor in tensors.items() if name != looked_up)
    shapes = (pool.shape for pool in layout.pools)
    cache = sum(s.n_kv_heads * s.layout.token_bytes * _keys_seen(test.n_depth, test.n_gen, s.window) for s in shapes)
    return weights * test.n_gen + cache

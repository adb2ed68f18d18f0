"""The work of the kernel that pools an indexer's keys, and prepares its queries."""

from bench.budget.work import AtMost, Call, Work


def _store_block_keys(call: Call) -> Work:
    n_heads = call["n_heads"]
    n_rows = call.tasks / call.lanes / (n_heads + 1)
    block_size = call.constant("BLOCK_SIZE")
    n_values = (2 * n_heads + 1) * call.constant("INDEX_DIM") + 2 * call.constant("ROPE_DIMS")
    key_bytes = n_rows / block_size * call.constant("INDEX_KEY_BYTES")
    # No task adds up more rows than a block has.
    return Work(AtMost(block_size), key_bytes, activations=4 * n_rows * n_values)


KERNELS = {"store_block_keys": _store_block_keys}

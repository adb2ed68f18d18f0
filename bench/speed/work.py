"""The least arithmetic and memory traffic that a test needs, for comparing its speed with the device's limits."""

import re
from math import prod

from bench.speed.contexts import SpeedTest
from gguf_io import TensorInfo
from syclama.layers.network import AttentionState, Network
from syclama.runtime.memory_plan import MemoryPlan


def _keys_seen(first: int, count: int, window: int | None) -> int:
    """Return the total number of keys that `count` queries from position `first` on attend to."""
    lengths = range(first + 1, first + count + 1)
    return sum(min(length, window) if window else length for length in lengths)


def _share_used(network: Network, tensor: TensorInfo) -> float:
    """Return the share of a tensor that one token uses. It is below 1 for a stack of experts."""
    return network.hparams.size_or_zero("expert_used_count") / tensor.shape[0] if "_exps" in tensor.name else 1


def prefill_flops(memory_plan: MemoryPlan, test: SpeedTest) -> float:
    """Count the floating-point operations of the matmuls and of attention.

    Only the last token needs logits. The other tokens can stop once they have given K and V to the last layer that
    has a cache, so nothing after that point is counted.
    """
    network = memory_plan.network
    last_layer = network.last_stateful_layer
    n_weights = 0.0
    for tensor in network.weights.matrix_tensors:
        match = re.match(r"blk\.(\d+)\.(attn_[qkv])?", tensor.name)
        if not match:
            continue
        layer = int(match[1])
        is_qkv = match[2] is not None
        if layer < last_layer or (layer == last_layer and is_qkv):
            n_weights += prod(tensor.shape) * _share_used(network, tensor)

    attention_products = 0
    for state in network.states:
        if isinstance(state, AttentionState) and state.kv_source_layer is None:
            n_keys = _keys_seen(test.n_depth, test.n_prompt, state.window)
            attention_products += state.n_heads * (state.head_dim + state.head_dim_v) * n_keys
    return 2 * (n_weights * test.n_prompt + attention_products)


def decode_bytes(memory_plan: MemoryPlan, test: SpeedTest) -> float:
    """Count the bytes of weights, KV cache and recurrent states that the decode steps must read."""
    network = memory_plan.network
    weight_bytes = 0.0
    for tensor in network.weights.matrix_tensors:
        # A token reads only one row of the embeddings, unless they are also the output layer.
        is_output_layer = tensor.name == "token_embd.weight" and "output.weight" not in network.weights
        if "token_embd" not in tensor.name or is_output_layer:
            weight_bytes += tensor.nbytes * _share_used(network, tensor)
    cache_bytes = sum(state.traffic(test.n_depth, test.n_gen) for state in memory_plan.states)
    return weight_bytes * test.n_gen + cache_bytes

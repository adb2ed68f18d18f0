"""The arithmetic and the memory traffic that a test needs at the least, to set its speed beside the device's limits."""

import re
from math import prod

from bench.speed.contender import Test
from gguf_io import TensorInfo
from syclama.layers.network import AttentionState, Network
from syclama.runtime.memory_plan import MemoryPlan


def _keys_seen(first: int, count: int, window: int | None) -> int:
    return sum(min(position + 1, window or position + 1) for position in range(first, first + count))


def _share_read(network: Network, tensor: TensorInfo) -> float:
    """Of a stack of experts, a token reads those that it chose."""
    return network.hparams.size_or_zero("expert_used_count") / tensor.shape[0] if "_exps" in tensor.name else 1


def prompt_flops(memory_plan: MemoryPlan, test: Test) -> float:
    """Only the last token needs logits, and so all that follows the last layer with a state of its own."""
    network, last = memory_plan.network, memory_plan.network.last_stateful_layer
    weights = 0.0
    for tensor in network.weights.matrix_tensors:
        layer = re.match(r"blk\.(\d+)\.(attn_[qkv])?", tensor.name)
        if layer and int(layer[1]) < last + bool(layer[2]):
            weights += prod(tensor.shape) * _share_read(network, tensor)
    states = (s for s in network.states if isinstance(s, AttentionState) and s.kv_source_layer is None)
    attention = sum(
        s.n_heads * (s.head_dim + s.head_dim_v) * _keys_seen(test.n_depth, test.n_prompt, s.window) for s in states
    )
    return 2 * (weights * test.n_prompt + attention)


def generation_bytes(memory_plan: MemoryPlan, test: Test) -> float:
    """A token reads every matrix but the embeddings, each recurrent state, and all of the cache that it sees."""
    network = memory_plan.network
    tied = () if "output.weight" in network.weights else ("token_embd.weight",)
    read = (
        tensor for tensor in network.weights.matrix_tensors if "token_embd" not in tensor.name or tensor.name in tied
    )
    weights = sum(tensor.nbytes * _share_read(network, tensor) for tensor in read)
    return weights * test.n_gen + sum(state.traffic(test.n_depth, test.n_gen) for state in memory_plan.states)

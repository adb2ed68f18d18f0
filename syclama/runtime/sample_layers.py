"""Chooses the few layers whose graph needs the same scratch memory and kernels as the graph of all layers.

A scratch buffer takes the lowest free slot of its kind. So what a layer needs depends only on the layer's own kind, and
on the rows that outlive it, such as the residual stream. The layers at which those begin or end are "boundaries". They
are all kept, and so is one layer of each kind between any two of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from graphs.rope import Rope
from syclama.layers.network import AttentionState, Network
from syclama.weights.adjusted import adapters_of
from syclama.weights.shard import layer_of


def _layer_kinds(network: Network) -> dict[int, Hashable]:
    """Describe each layer by all that its steps depend on: its state, its RoPE, its tensors and where those lie."""
    weights = network.weights
    shard = weights.shard
    mapped = weights.mapped.names
    tensors = defaultdict(list)
    for file in (weights.file, *(adapter.file for adapter in adapters_of(weights.file))):
        for name, tensor in file.tensors.items():
            role = name.split(".", 2)[-1]
            tensors[layer_of(name)].append((role, tensor.type, tensor.shape, shard.holds(name), name in mapped))
    kinds: dict[int, Hashable] = {}
    for layer in network.layers:
        turn = layer % shard.size  # Ranks take turns to get the columns that do not divide evenly.
        kinds[layer] = (network.states[layer], network.ropes.get(layer), frozenset(tensors[layer]), turn)
    return kinds


def sample_layers(network: Network, is_streamed: bool = False) -> list[int]:
    """Return the layers that stand for all that this device runs, in order."""
    shard = network.weights.shard
    layers = list(filter(shard.runs_streamed if is_streamed else shard.runs_layer, network.layers))
    kinds = _layer_kinds(network)
    boundaries = {*layers[-1:], network.last_stateful_layer}
    # A table of RoPE's angles lasts from its first use to its last, and the tables that overlap need a slot each.
    table_ends: set[int] = set()
    for (_, reads_other_cache), users in _users_of_rope_tables(network, layers).items():
        table_ends |= {users[0], users[-1]}
        if reads_other_cache:  # Such layers have a copy of the table's output rows, which takes an ordinary slot.
            boundaries |= {users[0], users[-1]}

    sample = []
    seen: set[Hashable] = set()
    for layer in layers:
        if layer in boundaries:
            seen.clear()
            sample.append(layer)
        elif layer in table_ends or kinds[layer] not in seen:
            seen.add(kinds[layer])
            sample.append(layer)
    return sample


def _users_of_rope_tables(network: Network, layers: Sequence[int]) -> dict[tuple[Rope, bool], list[int]]:
    """Group the layers by their RoPE, and by whether they read another layer's cache."""
    users = defaultdict(list)
    for layer in layers:
        state = network.states[layer]
        rope = network.ropes.get(layer)
        # The CPU applies the RoPE of its own layers, even where a card streams them.
        if rope and isinstance(state, AttentionState) and network.weights.shard.runs_layer(layer):
            users[rope, state.kv_source_layer is not None].append(layer)
    return users

"""Chooses the few layers whose graph needs the same scratch memory and kernels as the graph of all layers.

A scratch buffer takes the lowest free slot of its kind. So what a layer needs depends only on the layer's own kind, and
on the buffers that outlive it: the residual stream, and the tables of RoPE's angles, which last from their first use to
their last. The layers at which those begin or end are all kept, and so is one of each kind between any two of them.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from syclama.layers.network import AttentionState, Network
from syclama.weights.adjusted import adapters_of
from syclama.weights.shard import layer_of


def _layer_kinds(network: Network) -> dict[int, Hashable]:
    """Describe each layer by all that its steps depend on: its state, its RoPE, its tensors and where those lie."""
    weights = network.weights
    shard = weights.shard
    tensors = defaultdict(list)
    for file in (weights.file, *(adapter.file for adapter in adapters_of(weights.file))):
        for name, tensor in file.tensors.items():
            role = name.split(".", 2)[-1]
            tensors[layer_of(name)].append((role, tensor.type, tensor.shape, shard.holds(name)))
    kinds: dict[int, Hashable] = {}
    for layer in network.layers:
        turn = layer % shard.size  # Ranks take turns to get the columns that do not divide evenly.
        kinds[layer] = (network.states[layer], network.ropes.get(layer), frozenset(tensors[layer]), turn)
    return kinds


def sample_layers(network: Network) -> list[int]:
    """Return the layers that stand for all that this device runs, in order."""
    layers = list(filter(network.weights.shard.runs_layer, network.layers))
    kinds = _layer_kinds(network)
    boundaries = _boundaries(network, layers)
    sample = []
    seen: set[Hashable] = set()
    for layer in layers:
        if layer in boundaries:
            seen.clear()
        elif kinds[layer] in seen:
            continue
        else:
            seen.add(kinds[layer])
        sample.append(layer)
    return sample


def _boundaries(network: Network, layers: Sequence[int]) -> set[int]:
    """Return the layers at which a buffer that several layers use begins or ends."""
    users_by_table = defaultdict(list)
    for layer in layers:
        state = network.states[layer]
        if isinstance(state, AttentionState) and network.ropes.get(layer):
            # A layer that reads another's cache has a table for the output rows alone.
            users_by_table[network.ropes[layer], state.kv_source_layer is None].append(layer)
    boundaries = {*layers[:1], *layers[-1:], network.last_stateful_layer}
    for users in users_by_table.values():
        boundaries |= {users[0], users[-1]}
    return boundaries

"""Chooses which of the host's weights lie in pinned memory, from which a card copies at the link's full speed."""

from sycl_backend import Buffer
from syclama.layers.network import Network
from syclama.weights.shard import belongs_to_experts, layer_of


def pinned_weights(card: Network, host: Network) -> list[Buffer]:
    """Return the host's buffers that `card` copies from: those that it streams, and experts, which it may cache."""
    buffers: list[Buffer] = []
    if card.streamed:
        buffers += [buffer for matrix in card.streamed.matrices for buffer in matrix.on_host.buffers]
        buffers += [vector.on_host for vector in card.streamed.vectors]
    for projection in host.weights.projections:
        name = host.weights.name_of(projection.matrix)
        layer = layer_of(name)
        if layer is not None and belongs_to_experts(name) and card.weights.shard.runs_layer(layer):
            buffers += projection.matrix.buffers if host.weights.holds(projection.matrix) else []
    return list(dict.fromkeys(buffers))

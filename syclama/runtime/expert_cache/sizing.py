"""How much of a card's memory the cache of experts gets by default. The rules come from bench/expert_cache.py.

Each layer whose experts are in host memory costs a trip through the host, and each prompt's batch must bring those
experts over the link. So whole layers stay on the card beside the cache, and not all memory goes to it.
"""

from syclama.layers.network import Network
from syclama.weights.shard import belongs_to_experts, layer_of

MIB = 1 << 20
VARIANT = "the cache of experts"  # The first-run check may reject it under this name.
_WANTED_SHARE = 1 / 4  # The cache is to hold this share of the experts in host memory.
_MAX_USED_SHARE = 1 / 8  # If a token uses more of a layer's experts than this, whole layers do better.
_MIN_TOKENS_HELD = 2  # A cache that holds the experts of fewer tokens costs more than it saves.


def cached_layers(network: Network) -> list[int]:
    """Return the layers that this card runs, but whose routed experts are in host memory."""
    shard = network.weights.shard
    if shard.is_host:
        return []
    layers = [layer for layer in network.experts if shard.runs_layer(layer) and shard.offloads_experts(layer)]
    # Where the router is in host memory too, the CPU runs the whole block, and the card never learns its choices.
    blocks = [block.projections for block in network.feed_forwards]
    on_host = {each.matrix for block in blocks if all(each.is_offloaded for each in block) for each in block}
    return [layer for layer in layers if network.experts[layer].down.matrix not in on_host]


def host_bytes(network: Network) -> int:
    """Return the size of the experts that this card may cache."""
    layers = set(cached_layers(network))
    tensors = network.weights.file.tensors
    names = [name for name in network.weights.shard.offload.tensors if belongs_to_experts(name)]
    return sum(tensors[name].nbytes for name in names if layer_of(name) in layers)


def share_of(stage: Network, network: Network, size: int) -> int:
    """Return the part of a cache's `size` that one of the model's cards gets, by the experts that each lacks."""
    own_bytes = host_bytes(stage) if size else 0
    return size * own_bytes // sum(map(host_bytes, network.per_device)) if own_bytes else 0


def _used_share(network: Network) -> float:
    metadata = network.weights.file.metadata
    prefix = metadata["general.architecture"]
    return float(metadata[f"{prefix}.expert_used_count"] / metadata[f"{prefix}.expert_count"])


def wanted_share(network: Network) -> float:
    """Return the share of the host's experts that a cache should hold. It is 0 if a cache would lose."""
    if not network.experts or not network.generates or _used_share(network) > _MAX_USED_SHARE:
        return 0.0
    return _WANTED_SHARE


def wanted_bytes(network: Network) -> int:
    """Return the memory that does more in a cache than it would for whole layers."""
    return int(sum(map(host_bytes, network.per_device)) * wanted_share(network))


def default_mib(network: Network, spare_bytes: int) -> int:
    """Return the size of the cache where nothing else has a use for `spare_bytes`. It is 0 if a cache would lose."""
    # A card that shares the host's memory would only hold the same weights twice.
    if not wanted_bytes(network) or not network.weights.facts.hardware.discrete:
        return 0
    n_bytes = sum(map(host_bytes, network.per_device))
    if spare_bytes < _MIN_TOKENS_HELD * _used_share(network) * n_bytes:
        return 0
    return min(spare_bytes, n_bytes) // MIB

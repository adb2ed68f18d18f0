"""The placements that fitting chooses from. Each keeps more in host memory than the one before it.

What costs least speed leaves the card first:

1. The token embeddings, unless they are the output layer too. A token reads only one of their rows.
2. Routed experts, layer by layer. A token reads only a few of them.
3. Dense feed-forward weights, layer by layer. Attention and the KV cache still stay on the card.
4. Whole layers, with their caches.
"""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from syclama.layers.network import Network
from syclama.placement import Placement, most_cpu_layers
from syclama.runtime.layer_split import allowed_cuts
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.offloaded_tensors import feed_forward_tensors, has_tied_embeddings
from syclama.weights.shard import Shard, layer_of


class Steps:
    """Step 0 has the whole model on the card. Every step is a placement that flags can ask for too."""

    def __init__(self, placement: Placement, whole: MemoryPlan) -> None:
        self._network = whole.network
        n_layers = len(self._network.states)
        self._cache_bytes_per_layer = sum(plan.kv_bytes for plan in whole.per_device) // n_layers
        self._weights_bytes: dict[int, int] = {}
        self.expert_cache_share = 0.0
        """The card is to cache this share of the experts that have left it."""

        self.placements = [replace(placement, fit=False, gpu_layers=n_layers)]
        if overrides := _lookup_table_overrides(self._network):
            self._add(tensor_overrides=overrides)
        self.last_free = len(self.placements) - 1
        """Up to this step, no matmul has left the card."""
        for layer in sorted(self._network.experts):
            self._add(cpu_moe_layers=layer + 1)
        self.last_of_experts = len(self.placements) - 1
        """Up to this step, the card has all dense weights."""
        dense_layers = {layer_of(name) for name in feed_forward_tensors(self._network, n_layers)}
        for layer in range(n_layers):
            if layer in dense_layers:
                self._add(cpu_ffn_layers=layer + 1)
        self.last_with_all_layers = len(self.placements) - 1
        """Up to this step, the card runs every layer's attention."""
        for n_cpu_layers in range(1, most_cpu_layers(self._network) + 1):
            if len(allowed_cuts(self._network, n_cpu_layers)) >= placement.n_cards - 1:  # Each card keeps a layer.
                self._add(gpu_layers=n_layers - n_cpu_layers)
        self.last = len(self.placements) - 1

    def _add(self, **changes: Any) -> None:
        self.placements.append(replace(self.placements[-1], **changes))

    def weights_bytes(self, step: int) -> int:
        """Return the size of the file's tensors that a step has in host memory."""
        if step not in self._weights_bytes:
            host = Shard(offload=self.placements[step].offload_of(self._network), is_host=True)
            tensors = self._network.weights.file.tensors
            self._weights_bytes[step] = sum(tensor.nbytes for name, tensor in tensors.items() if host.holds(name))
        return self._weights_bytes[step]

    def reserved_bytes(self, step: int) -> int:
        """Return the memory that a step keeps for a cache of experts. No dense weight ever leaves for that."""
        if not self.last_free < step < self.last_of_experts:
            return 0
        return int(self.expert_cache_share * (self.weights_bytes(step) - self.weights_bytes(self.last_free)))

    def freed_bytes(self, step: int) -> int:
        """Estimate the card's memory that a step frees, less its reserve. Only a `MemoryPlan` knows it exactly."""
        n_cpu_layers = max(step - self.last_with_all_layers, 0)
        return self.weights_bytes(step) - self.reserved_bytes(step) + n_cpu_layers * self._cache_bytes_per_layer

    def first_that_frees(self, nbytes: int) -> int:
        """Return the first step that is estimated to free this much, or else the last."""
        return bisect_left(range(self.last), nbytes, key=self.freed_bytes)


def _lookup_table_overrides(network: Network) -> tuple[str, ...]:
    """Return a value of `-ot` for the embedding tables that no matmul reads. It needs no quoting in any shell."""
    # The longer name is that of Gemma 4's second table. The shorter one matches both tables.
    name = "per_layer_token_embd.weight" if has_tied_embeddings(network) else "token_embd.weight"
    return (f"{name}=CPU",) if name in network.weights else ()

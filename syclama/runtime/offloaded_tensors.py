"""Turns `--n-cpu-moe`, `--n-cpu-ffn` and `-ot` into the names of the tensors that go to host memory.

Only matrices move, and they move in the groups of `Weights.tensor_groups`. Small tensors, such as a norm's weights,
stay on whichever device needs them.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from sycl_backend import Error
from syclama.layers.network import Network
from syclama.options.tensor_overrides import TensorOverride
from syclama.weights.shard import belongs_to_experts, layer_of

_DENSE_FEED_FORWARD = (".ffn_gate.weight", ".ffn_up.weight", ".ffn_down.weight")
_MAX_SEARCH_SECONDS = 2.0


class OffloadedTensors(NamedTuple):
    """The value of `Offload.tensors`, and what the user should be told about it."""

    names: frozenset[str]
    notices: list[str]


def _first_layers_tensors(network: Network, n_layers: int) -> list[str]:
    layers = {name: layer_of(name) for group in network.weights.tensor_groups for name in group}
    return [name for name, layer in layers.items() if layer is not None and layer < n_layers]


def expert_tensors(network: Network, n_layers: int) -> frozenset[str]:
    """Return the names of the routed experts' tensors in the first `n_layers` layers, as `--n-cpu-moe` does."""
    return frozenset(filter(belongs_to_experts, _first_layers_tensors(network, n_layers)))


def feed_forward_tensors(network: Network, n_layers: int) -> frozenset[str]:
    """Return the names of the dense feed-forward matrices in the first `n_layers` layers, as `--n-cpu-ffn` does."""
    return frozenset(name for name in _first_layers_tensors(network, n_layers) if name.endswith(_DENSE_FEED_FORWARD))


def has_tied_embeddings(network: Network) -> bool:
    """Return whether the output layer multiplies by the embedding table, so that the CPU would run it too."""
    return network.generates and network.output.matrix is network.embeddings


def with_overrides(
    network: Network, overrides: Sequence[str], others: frozenset[str], n_cpu_layers: int = 0
) -> OffloadedTensors:
    """Apply the values of `-ot`. The first whose pattern is found in a name decides. If none is, `others` does.

    `network` is the whole model, of which the CPU has the first `n_cpu_layers` layers anyway.
    """
    if not overrides:
        return OffloadedTensors(others, [])
    groups = network.weights.tensor_groups
    matrices = [name for group in groups for name in group if name.endswith(".weight")]
    to_host = dict.fromkeys(others.intersection(matrices), True)
    decided: dict[str, bool] = {}
    notices = []
    search = _Search()
    for text in overrides:
        override = TensorOverride.parse(text)
        found = search.matches(override, matrices)
        new = [name for name in found if name not in decided]
        decided |= dict.fromkeys(new, override.card is None)
        if not found and search.matches(override, list(network.weights.file.tensors)):
            notices.append(f"-ot {text} is ignored: it matches only small tensors or a draft head's, which never move")
        elif not found:
            notices.append(f"-ot {text} is ignored: it matches no tensor; this model's are named like {matrices[-2]}")
        elif not new:
            notices.append(f"-ot {text} is ignored: an earlier pattern matches all its tensors, and the first one wins")
        elif override.card is not None and any(_is_in_first_layers(name, n_cpu_layers) for name in new):
            notices.append(f"-ot {text} does not apply to the layers that -ngl leaves on the CPU")
        elif override.card:
            notices.append(f"-ot {text} keeps each tensor on the card that runs its layer; -ts divides the layers")
    to_host |= decided

    moved = [group for group in groups if any(to_host.get(name) for name in group)]
    names = frozenset(name for group in moved for name in group)
    if dragged := [name for name in matrices if name in names and not to_host.get(name)]:
        subject = f"{dragged[0]} and {len(dragged) - 1} more go" if dragged[1:] else f"{dragged[0]} goes"
        notices.append(f"{subject} to the CPU too: the tensors of one matmul, or of one layer's experts, move together")
    if "token_embd.weight" in names and has_tied_embeddings(network):
        notices.append("the CPU runs the output layer too, since this model uses token_embd.weight for it")
    return OffloadedTensors(names, notices)


def _is_in_first_layers(name: str, n_layers: int) -> bool:
    layer = layer_of(name)
    return layer is not None and layer < n_layers


class _Search:
    """Searches names for patterns, within one limit of time for all. Backtracking could otherwise take years."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _MAX_SEARCH_SECONDS

    def matches(self, override: TensorOverride, names: Sequence[str]) -> list[str]:
        try:
            return [name for name in names if override.pattern.search(name, timeout=self._seconds_left())]
        except (TimeoutError, MemoryError):
            raise Error(f"the -ot pattern '{override.pattern.pattern}' takes too long to match; simplify it") from None

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.thread_time()
        if seconds <= 0:
            raise TimeoutError
        return seconds

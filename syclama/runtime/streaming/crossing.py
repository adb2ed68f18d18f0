"""Finds the crossing: the smallest batch for which the link carries the weights faster than the CPU multiplies them.

A streamed batch sends each weight once, however many tokens it has. The CPU's time grows with the tokens.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphs.matmul.multiply import MatmulCase
from graphs.rowwise import RowFunction
from graphs.tuning import Benchmark
from graphs.tuning.streaming import LINK_KEY, VARIANT, HostMatmulBenchmark, LinkBenchmark
from sycl_backend import DeviceFacts, Error
from syclama.layers.network import Network
from syclama.weights.shard import belongs_to_experts
from syclama.weights.streamed import StreamedWeights

# These stand for a card that was not measured: PCIe 3.0 x16 or 4.0 x8, and a desktop CPU.
ASSUMED_LINK_BYTES_PER_SECOND = 12e9
ASSUMED_HOST_OPS_PER_SECOND = 1e12
# Below this, the CPU waits for its memory, which is faster than any link.
_MIN_CROSSING = 32


class Crossing(NamedTuple):
    """Batches of `n_tokens` or more are streamed. None are if that is None."""

    n_tokens: int | None
    reason: str

    def streams(self, n_tokens: int) -> bool:
        return self.n_tokens is not None and n_tokens >= self.n_tokens


def can_stream(streamed: StreamedWeights, n_ubatch: int) -> bool:
    """Say whether a context needs streaming buffers. That must not depend on what is measured later."""
    return n_ubatch >= (streamed.forced_min_batch or _MIN_CROSSING)


def _expert_counts(network: Network, tensor_name: str) -> tuple[int, int]:
    """Return the number of experts in a matrix, and how many of them a token uses. A dense one has 0 of both."""
    if not belongs_to_experts(tensor_name):
        return 0, 0
    return network.hparams.size("expert_count"), network.hparams.size("expert_used_count")


def _host_benchmark(network: Network) -> HostMatmulBenchmark:
    """The CPU is timed on weights like the largest that the card streams."""
    assert network.streamed
    largest = max(network.streamed.matrices, key=lambda each: each.on_card.padded_rows * each.on_card.columns)
    format, n_rows = largest.on_card.tensors[0]
    n_experts, n_used = _expert_counts(network, largest.name)
    case = MatmulCase(
        format=format,
        n_rows=n_rows // (n_experts or 1),
        columns=largest.on_card.columns,
        n_experts=n_experts,
        n_used=n_used,
        is_prefill=True,
        function=RowFunction.IDENTITY,
        accumulate=False,
        affine=False,
    )
    return HostMatmulBenchmark(case, network.streamed.host_facts)


def streaming_benchmarks(network: Network) -> list[Benchmark]:
    """Return what the tuner checks and measures for a card that streams."""
    assert network.streamed
    return [LinkBenchmark(network.streamed.host_facts.hardware.lanes), _host_benchmark(network)]


def _work_of(network: Network) -> tuple[int, float]:
    """Return the bytes of the matrices that a card streams, and the operations that they take for one token."""
    assert network.streamed
    nbytes = 0
    n_operations = 0.0
    for each in network.streamed.matrices:
        matrix = each.on_card
        n_experts, n_used = _expert_counts(network, each.name)
        share = n_used / n_experts if n_experts else 1
        nbytes += sum(slab.buffer.nbytes for slab in matrix.slabs)
        n_operations += 2 * matrix.padded_rows * matrix.columns * share
    return nbytes, n_operations


def find_crossing(cards: Sequence[tuple[Network, DeviceFacts]]) -> Crossing:
    """Return the crossing of a model. `cards` are those of its stages that stream, and all of them do so together."""
    network, facts = cards[0]
    assert network.streamed
    forced = network.streamed.forced_min_batch
    for _, card_facts in cards:
        if VARIANT in card_facts.tuning.rejected:
            failure = f"the {VARIANT} failed its check on {card_facts.hardware.name}"
            if forced:
                raise Error(f"{failure}; leave out --op-offload-min-batch, or run 'syclama tune' to try it again")
            return Crossing(None, failure)
    if forced:
        return Crossing(forced, "as asked")

    link_seconds = 0.0
    seconds_per_token = 0.0
    for card, card_facts in cards:
        rates = dict(card_facts.tuning.rates)
        nbytes, n_operations = _work_of(card)
        link_seconds += nbytes / rates.get(LINK_KEY, ASSUMED_LINK_BYTES_PER_SECOND)
        seconds_per_token += n_operations / rates.get(_host_benchmark(card).key, ASSUMED_HOST_OPS_PER_SECOND)
    return Crossing(max(math.ceil(link_seconds / seconds_per_token), _MIN_CROSSING), _describe_rates(network, facts))


def _describe_rates(network: Network, facts: DeviceFacts) -> str:
    rates = dict(facts.tuning.rates)
    host_key = _host_benchmark(network).key
    link = rates.get(LINK_KEY, ASSUMED_LINK_BYTES_PER_SECOND) / 1e9
    host = rates.get(host_key, ASSUMED_HOST_OPS_PER_SECOND) / 1e9
    link_source, host_source = ("measured" if key in rates else "assumed" for key in (LINK_KEY, host_key))
    return f"link {link:.1f} GB/s, {link_source}; CPU {host:,.0f} GOP/s, {host_source}"

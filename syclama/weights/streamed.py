"""Pairs each weight that a card streams in prefill with the host's copy, from which it comes.

A card and its host declare the same weights in the same order, and each allocates only its own. A streamed graph names
the card's declarations, which have no memory. syclama/runtime/streaming gives each some for as long as it is in use.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from graphs.matmul import Matrix
from sycl_backend import Buffer, DeviceFacts
from syclama.weights.shard import layer_of
from syclama.weights.weights import Projection, Weights

_Weight = TypeVar("_Weight", Matrix, Buffer)


@dataclass(frozen=True)
class StreamedWeight(Generic[_Weight]):
    """A matrix or a vector, as the card and the host have declared it. An adapter has the name of what it adapts."""

    name: str
    layer: int
    on_card: _Weight
    on_host: _Weight


class StreamedWeights(NamedTuple):
    """All that one card streams."""

    matrices: list[StreamedWeight[Matrix]]
    vectors: list[StreamedWeight[Buffer]]
    host_facts: DeviceFacts
    forced_min_batch: int | None
    """The user has asked to stream batches from this many tokens on."""


def _matrices_of(projection: Projection) -> Iterator[Matrix]:
    yield projection.matrix
    yield from projection.adapter or ()


def streamed_weights(card: Weights, host: Weights, forced_min_batch: int | None) -> StreamedWeights | None:
    """Find the host's weights in the layers that `card` runs in a streamed batch. Return None if there is no matrix."""
    streamed = StreamedWeights([], [], host.facts, forced_min_batch)
    shard = card.shard
    for ours, theirs in zip(card.projections, host.projections, strict=True):
        name = card.name_of(ours.matrix)
        layer = layer_of(name)
        if layer is not None and shard.runs_streamed(layer) and not card.holds(ours.matrix):
            for on_card, on_host in zip(_matrices_of(ours), _matrices_of(theirs), strict=True):
                streamed.matrices.append(StreamedWeight(name, layer, on_card, on_host))
    for (name, vector), (_, host_vector) in zip(card.named_vectors, host.named_vectors, strict=True):
        layer = layer_of(name)
        if layer is not None and shard.runs_streamed(layer) and not shard.holds(name):
            streamed.vectors.append(StreamedWeight(name, layer, vector, host_vector))
    return streamed if streamed.matrices else None

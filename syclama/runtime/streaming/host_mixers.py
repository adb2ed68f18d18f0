"""The CPU's whole layers in a streamed batch. The card multiplies, and the CPU runs only what needs its caches.

That is the core of the layer's token mixer: attention with its RoPE, or a recurrent step. N-gram embeddings add their
lookup and their convolution.
"""

from dataclasses import dataclass
from typing import cast

from graphs.matmul import Matrix
from graphs.recurrent import DeltaShape
from graphs.rope import Rope
from graphs.rows import ROW_STEP, Rows
from sycl_backend import Pointer, round_up
from syclama.layers.network import Network
from syclama.layers.step import IndexerInputs, Step
from syclama.runtime.host_jobs import VALUE_BYTES, HostJob, dense_rows


@dataclass(frozen=True)
class MixerJob(HostJob):
    """Runs attention or the recurrent step of the layer `number`, for the batch that the host was last given."""

    widths: tuple[int, ...]
    """The card sends inputs of these widths, one after another: Q, K, V and an indexer's two, or a recurrent step's."""

    @classmethod
    def of(cls, network: Network, layer: int) -> "MixerJob":
        state = network.states[layer]
        assert state
        if isinstance(state, DeltaShape):
            widths = [state.channels, state.value_heads, state.value_heads]
            out_width = state.values
        else:
            widths = [state.n_heads * state.head_dim, state.n_kv_heads * state.head_dim]
            if not state.latent:  # A latent V is part of K.
                widths.append(state.n_kv_heads * state.head_dim_v)
            if state.indexer:
                widths += [state.indexer.n_heads * state.indexer.head_dim, state.indexer.head_dim]
            out_width = state.n_heads * state.head_dim_v
        return cls(layer, sum(round_up(width, ROW_STEP) for width in widths), out_width, tuple(widths))

    def inputs(self, sent: Pointer, n_rows: int) -> list[Rows]:
        """Return where each input lies in what is sent."""
        inputs = []
        for width in self.widths:
            inputs.append(dense_rows(sent, n_rows, width))
            sent = sent.at(VALUE_BYTES * n_rows * inputs[-1].stride)
        return inputs

    def matrices(self, network: Network) -> list[Matrix]:
        return []

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        inputs = self.inputs(sent, out.count)
        layer = self.number
        if layer in network.scan_weights:
            mixed = step.delta_rule(layer, network.scan_weights[layer], *inputs)
        elif layer in network.indexer_norms:
            q, k, v, indexer_q, indexer_k = inputs
            indexer = IndexerInputs(indexer_q, indexer_k, network.indexer_norms[layer])
            mixed = step.indexed_attention(layer, q, (k, v), cast(Rope, network.ropes[layer]), indexer)
        else:
            q, *kv = inputs
            mixed = step.attention(layer, q, (kv[0], kv[-1]), network.ropes[layer], network.sinks.get(layer))
        step.copy(mixed, out=out)


class NgramLookUpJob(MixerJob):
    """Looks up the n-gram embeddings of the layer `number`. The host has the batch's tokens, and reads nothing sent."""

    @classmethod
    def of(cls, network: Network, layer: int) -> "NgramLookUpJob":
        return cls(layer, 1, network.ngrams[layer].width, ())

    def sent_bytes(self, n_rows: int) -> int:
        return VALUE_BYTES

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        step.copy(step.ngram_embeddings(self.number, network.ngrams[self.number]), out=out)


class NgramConvolutionJob(MixerJob):
    """Runs the convolution of the n-gram embeddings of the layer `number`."""

    @classmethod
    def of(cls, network: Network, layer: int) -> "NgramConvolutionJob":
        channels = network.ngrams[layer].shape.channels
        return cls(layer, channels, channels, (channels,))

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        (x,) = self.inputs(sent, out.count)
        step.copy(step.ngram_convolution(self.number, network.ngrams[self.number], x), out=out)


def mixer_jobs(network: Network) -> list[MixerJob]:
    """List those that a host's `network` may be given."""
    if not network.is_streamed_from:
        return []
    layers = range(network.weights.shard.offload.n_layers)
    jobs = [MixerJob.of(network, layer) for layer in layers if network.states[layer]]
    for layer in filter(network.ngrams.__contains__, layers):
        jobs += [NgramLookUpJob.of(network, layer), NgramConvolutionJob.of(network, layer)]
    return jobs

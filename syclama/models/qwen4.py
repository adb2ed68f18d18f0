"""Qwen 4 has Qwen 3.5's delta-net and gated attention layers, and differs in three ways.

- The residual is several streams, and hyper-connections take the place of all norms between the sublayers.
- An indexer chooses the positions that each query of an attention layer sees.
- The mixtures may add n-gram embeddings to the streams before one layer.
"""

from collections.abc import Sequence

from graphs.norm import Gating, RowSlices
from graphs.rows import ROW_STEP
from syclama.layers import Attention, Decoder, DeltaNet, FeedForward, Layer, MoE, Rows, Step
from syclama.layers.blocks import Mixer
from syclama.layers.hyper_connections import HyperConnectedBlock, HyperConnection, stream_norm
from syclama.layers.mtp import MtpHead
from syclama.layers.ngram import NgramEmbedding, ngram_layer
from syclama.models.qwen35 import Qwen35

_OUTPUT_GATES = {"sigmoid": Gating.SIGMOID, "silu": Gating.SILU}


class Qwen4(Qwen35):
    """The `qwen4`, `qwen4moe` and `qwen4exp` architectures. The last two compute the same."""

    first_norm = "hc_attn_norm"

    def setup(self) -> None:
        super().setup()
        self.n_streams = self.hparams.size("hyper_connection.count")
        if self.n_streams < 2 or self.n_embd % ROW_STEP:
            raise self.weights.error(
                f"its residual has {self.n_streams} streams of {self.n_embd} values, "
                f"and needs at least 2, of a multiple of {ROW_STEP}"
            )
        # llama.cpp's files lack this key, since it always takes the sigmoid.
        output_gate = self.hparams.text("ssm.output_gate", "sigmoid")
        if output_gate not in _OUTPUT_GATES:
            raise self.weights.error(f"ssm.output_gate is {output_gate!r}, and must be {' or '.join(_OUTPUT_GATES)}")
        self._output_gate = _OUTPUT_GATES[output_gate]

    def make_layer(self, layer: int) -> Layer:
        mixer: Mixer
        if layer in self.recurrent_layers:
            mixer = DeltaNet(self, layer, output_gate=self._output_gate)
        else:
            mixer = Attention(self, layer, rope=self.rope, qk_norm=True, output_gate=True, indexed=True)
            self._check_indexer(layer, mixer)
        prefix = f"blk.{layer}."
        return HyperConnectedBlock(
            mixer_connection=HyperConnection(self, prefix, "hc_attn"),
            mixer=mixer,
            ffn_connection=HyperConnection(self, prefix, "hc_ffn"),
            ffn=FeedForward(self, layer) if self.architecture == "qwen4" else MoE(self, layer),
            ngrams=NgramEmbedding(self, layer) if layer == ngram_layer(self) else None,
        )

    def _check_indexer(self, layer: int, attention: Attention) -> None:
        """llama.cpp's converter writes ratios of 0 if `transformers` calls the layers "indexed_attention"."""
        if self.has_tensor(layer, "indexer.q_proj") and not attention.state.indexer:
            raise self.weights.error(
                f"layer {layer} has an indexer, but no block size for it; give the model's indexer_compress_ratio, "
                f"as in --override-kv {self.architecture}.attention.compress_ratios=int:4"
            )

    def declare_final_norm(self) -> None:
        self._final_connection = HyperConnection(self, "", "output_hc", injects=False)

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        return step.copy(_repeated(x, self.n_streams))

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        self._final_connection.collapse(step, x, out)

    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        step.matmul(self._final_connection.collapse(step, x), self.output.only_rows(tokens), out)


class Qwen4Head(MtpHead):
    """Qwen 4's MTP head. It reads the target's streams as the last layer left them, and projects each separately."""

    def declare_norms(self, builder: Decoder, prefix: str) -> None:
        self._hidden_norm = stream_norm(builder, f"{prefix}hnorm")
        self._final_connection = HyperConnection(builder, prefix, "hc_head", injects=False)

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        n_streams = self.n_streams
        embeddings = step.copy(_repeated(x, n_streams), self._embedding_norm)
        hidden = step.norm(step.target_hidden_states(), self._hidden_norm, head_dim=self.n_embd)
        # With a row for each stream, one matmul serves them all.
        concatenated = Rows.scratch(x.count * n_streams, 2 * self.n_embd)
        left, right = concatenated.split_columns(self.n_embd, self.n_embd)
        step.copy(embeddings.split(n_streams), out=left)
        step.copy(hidden.split(n_streams), out=right)
        streams = Rows.scratch(x.count, self.residual_width)
        step.matmul(concatenated, self._input_proj, streams.split(n_streams))
        return streams

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        self._final_connection.collapse(step, x, out)

    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        step.matmul(self._final_connection.collapse(step, x), self.output.only_rows(tokens), out)


def _repeated(x: Rows, n_streams: int) -> RowSlices:
    """Return a view that has each row once for each stream."""
    return RowSlices(x, n_streams, x.width, pitch=0)
